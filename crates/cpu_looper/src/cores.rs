//! Taking turns on the cores, for a generator and a scorer in one process.
//!
//! Two pools that each expect every core would keep waiting on their own descheduled threads.
//! Instead an engine books its threads for one step at a time, first come first served.

use std::sync::{Condvar, LazyLock, Mutex};

use crate::default_threads;

static TOTAL: LazyLock<usize> = LazyLock::new(default_threads);
static QUEUE: Mutex<Queue> = Mutex::new(Queue { next_ticket: 0, now_serving: 0, booked: 0 });
static CHANGED: Condvar = Condvar::new();

struct Queue {
    next_ticket: u64,
    now_serving: u64,
    booked: usize,
}

/// Cores that are given back on drop.
pub(crate) struct Booking(usize);

pub(crate) fn book(threads: usize) -> Booking {
    let cores = threads.min(*TOTAL);
    let mut queue = QUEUE.lock().unwrap();
    let ticket = queue.next_ticket;
    queue.next_ticket += 1;
    let must_wait =
        |queue: &mut Queue| queue.now_serving != ticket || queue.booked + cores > *TOTAL;
    let mut queue = CHANGED.wait_while(queue, must_wait).unwrap();
    queue.now_serving += 1;
    queue.booked += cores;
    CHANGED.notify_all();
    Booking(cores)
}

impl Drop for Booking {
    fn drop(&mut self) {
        QUEUE.lock().unwrap().booked -= self.0;
        CHANGED.notify_all();
    }
}
