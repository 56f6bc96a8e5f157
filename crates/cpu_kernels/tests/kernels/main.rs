//! Each kernel against candle's own operation, on every instruction set that runs here.

mod attention;
mod linear;
mod rows;

use candle_core::{Device, Tensor};
use cpu_kernels::{Cpu, Isa, Pool};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

fn cpus(threads: usize) -> impl Iterator<Item = Cpu> {
    Isa::available().into_iter().map(move |isa| Cpu { isa, pool: Pool::new(threads).unwrap() })
}

fn random(seed: u64, len: usize) -> Vec<f32> {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    (0..len).map(|_| rng.random_range(-1.0..1.0)).collect()
}

/// Vectors whose rotations are flat, or heaped where one 16-bit sum takes them.
fn hard_vectors() -> impl Iterator<Item = Vec<f32>> {
    let patterns: [fn(usize) -> f32; 6] = [
        |_| 1.0,
        |n| if n % 2 == 0 { 1.0 } else { -1.0 },
        |n| f32::from(n < 2),
        |n| f32::from(n < 16 && n % 4 < 2),
        |n| f32::from(n < 16 && n % 4 == 0),
        |n| if n < 32 { -1.0 } else { 0.1 },
    ];
    let sign = |a: usize, b: usize| if (a & b).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 };
    let unrotated =
        move |rotated: fn(usize) -> f32, at| (0..64).map(|n| sign(at, n) * rotated(n)).sum::<f32>();
    patterns
        .into_iter()
        .map(move |rotated| (0..64).map(|at| unrotated(rotated, at) / 64.0).collect())
}

fn tensor(values: &[f32], shape: impl Into<candle_core::Shape>) -> Tensor {
    Tensor::from_slice(values, shape.into(), &Device::Cpu).unwrap()
}

fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.flatten_all().unwrap().to_vec1().unwrap()
}

/// The root-mean-square error as a share of the expected values' own size.
fn relative_error(actual: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(actual.len(), expected.len());
    let error: f32 = actual.iter().zip(expected).map(|(a, e)| (a - e).powi(2)).sum();
    (error / expected.iter().map(|e| e * e).sum::<f32>()).sqrt()
}

#[track_caller]
fn assert_close(cpu: &Cpu, actual: &[f32], expected: &[f32], tolerance: f32) {
    let error = relative_error(actual, expected);
    assert!(error < tolerance, "{}: error {error} exceeds {tolerance}", cpu.isa.name());
}

/// Lets a run under an emulator prove that it tested the path that it meant to.
#[test]
fn the_expected_instruction_set_is_picked() {
    let names: Vec<_> = Isa::available().into_iter().map(Isa::name).collect();
    assert_eq!(names.last(), Some(&"portable"));
    if let Ok(expected) = std::env::var("EXPECTED_ISA") {
        assert_eq!(names[0], expected);
    }
}
