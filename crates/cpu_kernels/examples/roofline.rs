//! How close the linear layers come to this machine's limits, and to the libraries they replace.
//!
//! Prints three Markdown tables of medians, each from interleaved runs:
//! - `limits`: a 360M-parameter Llama's matrices against read bandwidth and multiply throughput;
//! - `candle`: our product against candle's `QMatMul`;
//! - `rayon`: a fork and join of our pool against one of rayon's.
//!
//! `cargo run --release -p cpu_kernels --example roofline [ISA] [TABLE...]`

use std::hint::black_box;
use std::time::Instant;

use candle_core::quantized::{GgmlDType, QMatMul, QTensor};
use candle_core::{Device, Module, Tensor};
use cpu_kernels::{Arena, Cpu, Isa, Matrix, Pool, Precision, Product, probe};
use rayon::prelude::*;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;
type Table = fn(&Cpu) -> Result;

const TABLES: [(&str, Table); 3] =
    [("limits", against_limits), ("candle", against_candle), ("rayon", against_rayon)];
const LAYERS: usize = 32;
/// (outputs, inputs) of QKV, attention output, gate with up, and down.
const SHAPES: [(usize, usize); 4] = [(1600, 960), (960, 960), (5120, 960), (960, 2560)];
/// The same of a 1.7B model. Its depths are multiples of 256, as candle's tiled kernels need.
const WIDE_SHAPES: [(usize, usize); 4] = [(6144, 2048), (2048, 2048), (16384, 2048), (2048, 8192)];
const ROUNDS: usize = 9;

fn seconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn noise(index: usize) -> f32 {
    (index.wrapping_mul(2_654_435_761) % 2001) as f32 / 1000.0 - 1.0
}

fn weight(output: usize, input: usize) -> f32 {
    noise(output * 7 + input)
}

fn pack(
    cpu: &Cpu,
    arena: &mut Arena,
    precision: Precision,
    shapes: &[(usize, usize)],
) -> Result<Vec<Matrix>> {
    let fill = |output, row: &mut [f32]| {
        row.iter_mut().enumerate().for_each(|(input, out)| *out = weight(output, input));
    };
    shapes
        .iter()
        .map(|&shape| Ok(Matrix::from_floats(cpu, arena, precision, shape, fill)?))
        .collect()
}

fn multiply_all(cpu: &Cpu, matrices: &[Matrix], input: &[f32], rows: usize) {
    for matrix in matrices {
        black_box(Product::of(matrix).compute(&cpu.pool, &input[..rows * matrix.inputs()]));
    }
}

fn main() -> Result {
    let (tables, isas): (Vec<String>, Vec<String>) =
        std::env::args().skip(1).partition(|word| TABLES.iter().any(|(name, _)| name == word));
    let isa = Isa::available().into_iter().find(|isa| isas.iter().all(|name| name == isa.name()));
    let threads = std::thread::available_parallelism()?.get();
    let cpu = Cpu {
        isa: isa.ok_or("no such table, or instruction set on this CPU")?,
        pool: Pool::new(threads)?,
    };

    println!("{} on {threads} threads", cpu.isa.name());
    for (name, print) in TABLES {
        if tables.is_empty() || tables.iter().any(|wanted| wanted == name) {
            println!();
            print(&cpu)?;
        }
    }
    Ok(())
}

fn against_limits(cpu: &Cpu) -> Result {
    println!("| Weights | Rows | GB/s | Limit | GMAC/s | Limit | Share of the nearer limit |");
    println!("|---|--:|--:|--:|--:|--:|--:|");
    for (precision, bits) in [(Precision::Q8, 8), (Precision::Q5, 5), (Precision::Q4, 4)] {
        let mut arena = Arena::default();
        let matrices = pack(cpu, &mut arena, precision, &SHAPES.repeat(LAYERS))?;
        let gigabytes = arena.allocated_bytes() as f64 / 1e9;
        let weights: usize = matrices.iter().map(|m| m.outputs() * m.inputs()).sum();
        for rows in [1, 4, 16, 64, 256] {
            let input: Vec<f32> = (0..rows * 2560).map(noise).collect();
            let (mut layers, mut reads, mut peaks) = (vec![], vec![], vec![]);
            for _ in 0..ROUNDS {
                reads.push(seconds(|| probe::read_weights(cpu, &matrices)));
                let mut done = 0;
                let elapsed = seconds(|| done = probe::multiply(cpu));
                peaks.push(done as f64 / 1e9 / elapsed);
                layers.push(seconds(|| multiply_all(cpu, &matrices, &input, rows)));
            }
            let (time, peak) = (median(layers), median(peaks));
            let (read, bandwidth) = (gigabytes / time, gigabytes / median(reads));
            let rate = (rows * weights) as f64 / 1e9 / time;
            let share = 100.0 * (read / bandwidth).max(rate / peak);
            println!(
                "| q{bits} | {rows} | {read:.1} | {bandwidth:.1} | {rate:.0} | {peak:.0} | {share:.0}% |"
            );
        }
    }
    Ok(())
}

/// The last column says whether candle gives the batch's first row the bits that it has alone.
fn against_candle(cpu: &Cpu) -> Result {
    println!(
        "| Hidden size | candle's type | Rows | Our ms | candle's ms | candle keeps a row's bits |"
    );
    println!("|--:|---|--:|--:|--:|---|");
    // Enough layers that the weights do not stay in a cache.
    for (shapes, precision, dtype) in [
        (SHAPES.repeat(16), Precision::Q8, GgmlDType::Q8_0),
        (SHAPES.repeat(16), Precision::Q4, GgmlDType::Q4_0),
        (WIDE_SHAPES.repeat(2), Precision::Q8, GgmlDType::Q8_0),
        (WIDE_SHAPES.repeat(2), Precision::Q4, GgmlDType::Q4K),
    ] {
        let ours = pack(cpu, &mut Arena::default(), precision, &shapes)?;
        let theirs = shapes.iter().map(|&shape| pack_for_candle(shape, dtype));
        let theirs = theirs.collect::<Result<Vec<_>>>()?;
        for rows in [1, 4, 16, 64] {
            let input: Vec<f32> = (0..rows * 8192).map(noise).collect();
            let tensors = shapes.iter().map(|&(_, inputs)| {
                Tensor::from_slice(&input[..rows * inputs], (rows, inputs), &Device::Cpu)
            });
            let tensors = tensors.collect::<candle_core::Result<Vec<_>>>()?;
            let (mut our_times, mut their_times, mut outcome) = (vec![], vec![], Ok(()));
            for _ in 0..ROUNDS {
                our_times.push(seconds(|| multiply_all(cpu, &ours, &input, rows)));
                let mut layers = theirs.iter().zip(&tensors);
                let run = || layers.try_for_each(|(matrix, x)| matrix.forward(x).map(drop));
                their_times.push(seconds(|| outcome = Device::Cpu.with_context(run)));
            }
            outcome?;
            let first_row = |x: &Tensor| theirs[0].forward(x)?.get(0)?.to_vec1::<f32>();
            let same = first_row(&tensors[0])? == first_row(&tensors[0].narrow(0, 0, 1)?)?;
            println!(
                "| {} | {dtype:?} | {rows} | {:.1} | {:.1} | {} |",
                shapes[0].1,
                median(our_times) * 1e3,
                median(their_times) * 1e3,
                if same { "yes" } else { "no" }
            );
        }
    }
    Ok(())
}

fn pack_for_candle((outputs, inputs): (usize, usize), dtype: GgmlDType) -> Result<QMatMul> {
    let weights = (0..outputs * inputs).map(|index| weight(index / inputs, index % inputs));
    let weights = Tensor::from_iter(weights, &Device::Cpu)?.reshape((outputs, inputs))?;
    Ok(QMatMul::from_qtensor(QTensor::quantize(&weights, dtype)?)?)
}

/// rayon is timed from inside its pool, where it forks fastest.
fn against_rayon(cpu: &Cpu) -> Result {
    const FORKS: usize = 2000;
    const ITEMS: usize = 32;
    let rayon = rayon::ThreadPoolBuilder::new().num_threads(cpu.pool.threads()).build()?;
    let micros = |times| median(times) * 1e6 / FORKS as f64;
    println!("| Additions in each of {ITEMS} items | Our µs per fork | rayon's |");
    println!("|--:|--:|--:|");
    for additions in [0, 1000, 10_000] {
        let item = |_| _ = black_box((0..additions).map(black_box).sum::<usize>());
        let (mut ours, mut theirs) = (vec![], vec![]);
        for _ in 0..ROUNDS {
            ours.push(seconds(|| (0..FORKS).for_each(|_| cpu.pool.for_each(ITEMS, item))));
            let forks = || (0..FORKS).for_each(|_| (0..ITEMS).into_par_iter().for_each(item));
            theirs.push(rayon.install(|| seconds(forks)));
        }
        println!("| {additions} | {:.1} | {:.1} |", micros(ours), micros(theirs));
    }
    Ok(())
}
