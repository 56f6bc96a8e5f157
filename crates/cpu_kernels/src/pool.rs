//! Fork and join in about a microsecond.
//!
//! A decode step forks some two hundred times in a few milliseconds, too often for workers that
//! sleep between jobs. These spin briefly and then park. A job invites no more workers than it has
//! items, and waits only for those that joined it, so one that the system has descheduled holds
//! nobody up.

use std::any::Any;
use std::cell::{RefCell, UnsafeCell};
use std::io;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::memory::Scatter;
use crate::tile::EvenSplit;

/// Longer than the gap between two steps, short enough to cost nothing when idle.
const SPIN_TIME: Duration = Duration::from_micros(500);

/// How many shares a worker helps with after its own. The caller helps with all.
const NEIGHBOURS: usize = 3;

// The gate is one word: the job's number, how many threads are invited, and how many workers are
// in. It is shut when nobody is invited.
const NEXT_JOB: u64 = 1 << 32;
const ONE_INVITED: u64 = 1 << 16;
const INVITED: u64 = NEXT_JOB - ONE_INVITED;
const MEMBERS: u64 = ONE_INVITED - 1;

thread_local! {
    static JOB_COUNTS: RefCell<Option<Vec<usize>>> = const { RefCell::new(None) };
}

type Task<'a> = dyn Fn(usize) + Sync + 'a;

/// A fixed set of threads, of which the caller is one.
pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    busy: AtomicBool,
    prepare: Arc<dyn Fn() + Send + Sync>,
}

struct Shared {
    gate: AtomicU64,
    /// Written while the gate is shut and empty; read by those inside it. Between jobs, the task
    /// dangles.
    job: UnsafeCell<(*const Task<'static>, usize)>,
    cursors: Vec<Cursor>,
    stopping: AtomicBool,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

// SAFETY: the gate orders every access to `job`.
unsafe impl Sync for Shared {}
// SAFETY: the task in `job` is only borrowed, and is `Sync`.
unsafe impl Send for Shared {}

/// Held, and then forgotten, wherever unwinding would free a task that other threads still run, or
/// leave the gate occupied for good. A task's own panic is caught before it gets this far.
struct AbortOnUnwind;

impl Drop for AbortOnUnwind {
    fn drop(&mut self) {
        std::process::abort();
    }
}

/// The next item of one thread's share, on a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Cursor(AtomicUsize);

impl Cursor {
    /// Takes a quarter of the items left before `end`. A claim waits for all of the thread's
    /// pending writes, so claims should be few; the last are small, so threads finish together.
    fn claim(&self, end: usize) -> Option<Range<usize>> {
        let run_end = |next: usize| (next < end).then(|| next + (end - next).div_ceil(4));
        let start = self.0.fetch_update(Relaxed, Relaxed, run_end).ok()?;
        Some(start..run_end(start)?)
    }
}

impl Pool {
    pub fn new(threads: usize) -> io::Result<Self> {
        Self::prepared_by(threads, || {})
    }

    /// Each worker first calls `prepare`, which may tell the system where to run it.
    pub fn prepared_by(
        threads: usize,
        prepare: impl Fn() + Send + Sync + 'static,
    ) -> io::Result<Self> {
        assert!(threads as u64 <= MEMBERS);
        let shared = Arc::new(Shared {
            gate: AtomicU64::new(0),
            job: UnsafeCell::new((std::ptr::null::<fn(usize)>(), 0)),
            cursors: (0..threads.max(1)).map(|_| Cursor::default()).collect(),
            stopping: AtomicBool::new(false),
            panic: Mutex::new(None),
        });
        let (busy, prepare) = (AtomicBool::new(false), Arc::new(prepare));
        let mut pool = Self { shared, workers: Vec::new(), busy, prepare };
        for index in 1..threads {
            let (shared, prepare) = (pool.shared.clone(), pool.prepare.clone());
            let builder = thread::Builder::new().name(format!("scaffold-pool-{index}"));
            pool.workers.push(builder.spawn(move || {
                prepare();
                shared.serve(index)
            })?);
        }
        Ok(pool)
    }

    /// Prepares the calling thread as the workers were, for one that does nothing but drive them.
    pub fn prepare_caller(&self) {
        (self.prepare)();
    }

    pub fn threads(&self) -> usize {
        self.shared.cursors.len()
    }

    /// For tests: the number of items in each job that `run` gives to any pool.
    #[doc(hidden)]
    pub fn job_counts(run: impl FnOnce()) -> Vec<usize> {
        JOB_COUNTS.set(Some(Vec::new()));
        run();
        JOB_COUNTS.take().unwrap_or_default()
    }

    /// The indices below `count` that each thread starts on.
    pub(crate) fn shares(&self, count: usize) -> EvenSplit {
        self.shared.shares(count)
    }

    /// Calls `task` once for each index below `count`. A panic in it reaches the caller.
    ///
    /// Each thread starts on a contiguous share of the indices, which keeps its reads sequential,
    /// and then helps with the others' shares.
    pub fn for_each(&self, count: usize, task: impl Fn(usize) + Sync) {
        JOB_COUNTS.with_borrow_mut(|counts| counts.iter_mut().for_each(|all| all.push(count)));
        if count <= 1 || self.workers.is_empty() || self.busy.swap(true, Acquire) {
            return (0..count).for_each(task);
        }
        let shared = &*self.shared;
        // SAFETY: only the lifetime changes. The task outlives its use, because this function
        // returns only once the gate is shut and empty.
        let erased = unsafe { std::mem::transmute::<*const Task<'_>, *const Task<'static>>(&task) };
        // SAFETY: `busy` admits one caller, and the last job left the gate shut and empty.
        unsafe { *shared.job.get() = (erased, count) };
        let shares = self.shares(count);
        for (share, cursor) in shares.ranges().zip(&shared.cursors) {
            cursor.0.store(share.start, Relaxed);
        }
        let guard = AbortOnUnwind;
        shared.gate.fetch_add(NEXT_JOB + shares.parts as u64 * ONE_INVITED, Release);
        self.workers[..shares.parts - 1].iter().for_each(|worker| worker.thread().unpark());

        shared.work(0, &task, count);
        shared.gate.fetch_and(!INVITED, Relaxed);
        let mut spins = 0;
        while shared.gate.load(Acquire) & MEMBERS != 0 {
            pause(&mut spins);
        }
        std::mem::forget(guard);
        let panic = shared.panic.lock().unwrap().take();
        self.busy.store(false, Release);
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
    }

    /// `task(index)` for each index below `count`, in order.
    pub fn map<T: Send + Sync>(&self, count: usize, task: impl Fn(usize) -> T + Sync) -> Vec<T> {
        let slots: Vec<OnceLock<T>> = (0..count).map(|_| OnceLock::new()).collect();
        self.for_each(count, |index| _ = slots[index].set(task(index)));
        slots.into_iter().filter_map(OnceLock::into_inner).collect()
    }

    /// The parallel form of `items.chunks_exact_mut(len).enumerate().for_each(task)`.
    pub fn for_each_chunk<T: Send>(
        &self,
        items: &mut [T],
        len: usize,
        task: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let count = items.len() / len;
        let items = Scatter::new(items);
        self.for_each(count, |index| {
            // SAFETY: each index is visited once, and chunks do not overlap.
            task(index, unsafe { std::slice::from_raw_parts_mut(items.at(index * len, len), len) });
        });
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            let _ = worker.join();
        }
    }
}

impl Shared {
    fn shares(&self, count: usize) -> EvenSplit {
        EvenSplit::with_parts(count, self.cursors.len().min(count))
    }

    fn serve(&self, index: usize) {
        let mut last_job = 0;
        while let Some(job) = self.join_job_after(last_job, index) {
            last_job = job;
            let guard = AbortOnUnwind;
            // SAFETY: this thread is inside the gate, so nobody writes the job.
            let (task, count) = unsafe { *self.job.get() };
            // SAFETY: the caller keeps the task alive until this thread has left the gate.
            self.work(index, unsafe { &*task }, count);
            std::mem::forget(guard);
            self.gate.fetch_sub(1, Release);
        }
    }

    /// Waits for a new job and enters its gate. `None` means that the pool is stopping.
    fn join_job_after(&self, last_job: u64, index: usize) -> Option<u64> {
        let (mut idle_since, mut spins) = (Instant::now(), 0);
        while !self.stopping.load(Acquire) {
            let gate = self.gate.load(Relaxed);
            if (index as u64) < (gate & INVITED) / ONE_INVITED && gate / NEXT_JOB != last_job {
                if self.gate.compare_exchange(gate, gate + 1, Acquire, Relaxed).is_ok() {
                    return Some(gate / NEXT_JOB);
                }
            } else if pause(&mut spins) && idle_since.elapsed() > SPIN_TIME {
                thread::park();
                (idle_since, spins) = (Instant::now(), 0);
            }
        }
        None
    }

    fn work(&self, first_share: usize, task: &Task, count: usize) {
        let shares = self.shares(count);
        let visited = if first_share == 0 { shares.parts } else { 1 + NEIGHBOURS };
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            for share in (first_share..shares.parts).chain(0..first_share).take(visited) {
                let end = shares.range(share).end;
                while let Some(run) = self.cursors[share].claim(end) {
                    run.for_each(task);
                }
            }
        }));
        if let Err(panic) = outcome {
            *self.panic.lock().unwrap() = Some(panic);
        }
    }
}

/// One turn of a wait: a spin at first, then an offer of the core to others. True if it yielded.
fn pause(spins: &mut u32) -> bool {
    *spins = spins.saturating_add(1);
    let yields = *spins > 1000;
    if yields {
        thread::yield_now();
    } else {
        std::hint::spin_loop();
    }
    yields
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_index_runs_once_for_any_thread_count() {
        for threads in [1, 2, 5, 48] {
            let pool = Pool::new(threads).unwrap();
            for count in (0..40).cycle().take(400) {
                let mut visits = vec![0; count];
                pool.for_each_chunk(&mut visits, 1, |index, visit| visit[0] += index + 1);
                assert_eq!(visits, (1..=count).collect::<Vec<_>>());
            }
        }
    }

    #[test]
    fn a_small_job_reaches_only_the_first_workers() {
        let pool = Pool::new(16).unwrap();
        for _ in 0..200 {
            pool.for_each(3, |_| {
                thread::yield_now();
                let name = thread::current().name().unwrap_or_default().to_string();
                assert!(matches!(name.strip_prefix("scaffold-pool-"), None | Some("1" | "2")));
            });
        }
    }

    #[test]
    fn a_slow_thread_is_left_with_a_quarter_of_its_share() {
        let (pool, caller) = (Pool::new(2).unwrap(), thread::current().id());
        let (has_joined, by_caller) = (AtomicBool::new(false), AtomicUsize::new(0));
        pool.for_each(64, |_| {
            let is_slow = thread::current().id() != caller;
            has_joined.fetch_or(is_slow, Relaxed);
            by_caller.fetch_add(usize::from(!is_slow), Relaxed);
            let start = Instant::now();
            while !has_joined.load(Relaxed) || is_slow && by_caller.load(Relaxed) < 56 {
                assert!(start.elapsed().as_secs() < 30, "nobody took over the slow thread's work");
                thread::yield_now();
            }
        });
        assert_eq!(by_caller.into_inner(), 56);
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_lives_on() {
        let pool = Pool::new(3).unwrap();
        let job = AssertUnwindSafe(|| pool.for_each(64, |index| assert_ne!(index, 60)));
        assert!(catch_unwind(job).is_err());
        assert_eq!(pool.map(3, |index| index * 2), [0, 2, 4]);
    }

    #[test]
    fn a_nested_job_runs_on_its_own_thread() {
        let pool = Pool::new(2).unwrap();
        assert_eq!(pool.map(2, |i| pool.map(2, |j| 2 * i + j)), [[0, 1], [2, 3]]);
    }
}
