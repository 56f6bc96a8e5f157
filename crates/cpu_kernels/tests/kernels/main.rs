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
