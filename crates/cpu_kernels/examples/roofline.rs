//! How close the linear layers come to this machine's limits.
//!
//! Runs the matrices of a 360M-parameter Llama for several batch sizes, interleaved with probes of
//! read bandwidth and of multiply throughput, and prints the medians as a Markdown table.
//!
//! `cargo run --release -p cpu_kernels --example roofline [ISA]`

use std::hint::black_box;
use std::time::Instant;

use cpu_kernels::{Arena, Cpu, Isa, Matrix, Pool, Precision, Product, probe};

const LAYERS: usize = 32;
/// (outputs, inputs) of QKV, attention output, gate with up, and down.
const SHAPES: [(usize, usize); 4] = [(1600, 960), (960, 960), (5120, 960), (960, 2560)];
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

fn main() -> std::io::Result<()> {
    let wanted = std::env::args().nth(1);
    let isa = Isa::available().into_iter().find(|i| wanted.as_ref().is_none_or(|w| w == i.name()));
    let threads = std::thread::available_parallelism()?.get();
    let cpu =
        Cpu { isa: isa.expect("an instruction set that runs here"), pool: Pool::new(threads)? };

    println!("{} on {threads} threads\n", cpu.isa.name());
    println!("| Weights | Rows | GB/s | Limit | GMAC/s | Limit | Share of the nearer limit |");
    println!("|---|--:|--:|--:|--:|--:|--:|");
    for (precision, bits) in [(Precision::Q8, 8), (Precision::Q4, 4)] {
        let mut arena = Arena::default();
        let mut matrices = Vec::new();
        for shape in SHAPES.repeat(LAYERS) {
            matrices.push(Matrix::from_floats(
                &cpu,
                &mut arena,
                precision,
                shape,
                |output, row| {
                    row.iter_mut()
                        .enumerate()
                        .for_each(|(i, weight)| *weight = noise(output * 7 + i));
                },
            )?);
        }
        let gigabytes = arena.allocated_bytes() as f64 / 1e9;
        let weights: usize = matrices.iter().map(|m| m.outputs() * m.inputs()).sum();
        for rows in [1, 4, 16, 64, 256] {
            let input: Vec<f32> = (0..rows * 2560).map(noise).collect();
            let (mut layers, mut reads, mut peaks) = (vec![], vec![], vec![]);
            for _ in 0..ROUNDS {
                reads.push(seconds(|| probe::read_weights(&cpu, &matrices)));
                let mut done = 0;
                let elapsed = seconds(|| done = probe::multiply(&cpu, bits));
                peaks.push(done as f64 / 1e9 / elapsed);
                layers.push(seconds(|| {
                    for matrix in &matrices {
                        let input = &input[..rows * matrix.inputs()];
                        black_box(Product::of(matrix).compute(&cpu.pool, input));
                    }
                }));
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
