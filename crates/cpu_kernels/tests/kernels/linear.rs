use std::panic::{AssertUnwindSafe, catch_unwind};

use cpu_kernels::{
    Activation, Arena, CodeFormat, CodedRow, Cpu, FloatType, GroupedProduct, Matrix, Norm, Pool,
    Precision, Product, Routes, RowOp, Table,
};

use crate::{assert_close, cpus, hard_vectors, random, relative_error, tensor, values};

/// (rows, outputs, inputs), around the edges of tiles, panels and groups.
const SHAPES: [(usize, usize, usize); 8] = [
    (1, 64, 64),
    (2, 33, 31),
    (3, 17, 65),
    (4, 96, 128),
    (5, 31, 200),
    (6, 9, 96),
    (13, 70, 7),
    (47, 1, 1500),
];

const PRECISIONS: [(Precision, f32); 7] = [
    (Precision::Float(FloatType::F32), 1e-5),
    (Precision::Float(FloatType::F16), 1e-3),
    (Precision::Float(FloatType::Bf16), 5e-3),
    (Precision::Q8, 0.015),
    (Precision::FullQ8, 0.015),
    (Precision::Q5, 0.06),
    (Precision::Q4, 0.12),
];

fn pack(cpu: &Cpu, precision: Precision, weights: &[f32], inputs: usize) -> Matrix {
    let shape = (weights.len() / inputs, inputs);
    Matrix::from_floats(cpu, &mut Arena::default(), precision, shape, |output, row| {
        row.copy_from_slice(&weights[output * inputs..][..inputs]);
    })
    .unwrap()
}

fn unpack(matrix: &Matrix) -> Vec<f32> {
    let mut weights = vec![0.0; matrix.outputs() * matrix.inputs()];
    for (output, row) in weights.chunks_mut(matrix.inputs()).enumerate() {
        matrix.read_row(output, row);
    }
    weights
}

fn candle_product(input: &[f32], weights: &[f32], inputs: usize) -> Vec<f32> {
    let weights = tensor(weights, (weights.len() / inputs, inputs)).t().unwrap();
    values(&tensor(input, (input.len() / inputs, inputs)).matmul(&weights).unwrap())
}

#[test]
fn products_and_rows_match_candle_at_every_precision() {
    for cpu in cpus(2) {
        for (rows, outputs, inputs) in SHAPES {
            // Several batches, since the error of a few dozen outputs is much a matter of luck.
            let (input, weights) = (random(1, 8 * rows * inputs), random(2, outputs * inputs));
            let expected = candle_product(&input, &weights, inputs);
            for (precision, tolerance) in PRECISIONS {
                let matrix = pack(&cpu, precision, &weights, inputs);
                let batches = input.chunks(rows * inputs);
                let product: Vec<f32> =
                    batches.flat_map(|x| Product::of(&matrix).compute(&cpu.pool, x)).collect();
                assert_close(&cpu, &product, &expected, tolerance);
                assert_close(&cpu, &unpack(&matrix), &weights, tolerance);
            }
        }
    }
}

#[test]
fn matrices_of_any_formats_stack_under_one_bias_and_residual() {
    for cpu in cpus(2) {
        for (rows, outputs, inputs) in SHAPES {
            let (input, weights) = (random(1, rows * inputs), random(2, outputs * inputs));
            let matrices =
                &PRECISIONS.map(|(precision, _)| pack(&cpu, precision, &weights, inputs));
            let apart = matrices.each_ref().map(|m| Product::of(m).compute(&cpu.pool, &input));
            let side_by_side = (0..rows).flat_map(|row| {
                apart.iter().flat_map(move |part| &part[row * outputs..][..outputs])
            });

            let width = matrices.len() * outputs;
            let (bias, residual) = (random(3, width), random(4, rows * width));
            let expected: Vec<f32> =
                side_by_side.enumerate().map(|(i, x)| x + bias[i % width] + residual[i]).collect();
            let (bias, residual) = (Some(&bias[..]), Some(&residual[..]));
            let product = Product { before: None, matrices, bias, residual };
            assert_eq!(product.compute(&cpu.pool, &input), expected);
        }
    }
}

#[test]
fn a_fused_row_operation_gives_the_same_bits_as_a_separate_one() {
    for cpu in cpus(2) {
        for (rows, outputs, inputs) in SHAPES {
            let norm =
                Norm { weight: random(3, inputs), bias: None, centered: false, epsilon: 1e-3 };
            let input = random(1, 2 * rows * inputs);
            for (precision, _) in PRECISIONS {
                let matrix = pack(&cpu, precision, &random(2, outputs * inputs), inputs);
                for op in [RowOp::Normalize(&norm), RowOp::Gate(Activation::Silu)] {
                    let mapped = op.apply(cpu.isa, &cpu.pool, &input, inputs);
                    let (plain, before) = (Product::of(&matrix), Some(op));
                    let fused = Product { before, ..plain }.compute(&cpu.pool, &input);
                    assert_eq!(fused, plain.compute(&cpu.pool, &mapped));
                }
            }
        }
    }
}

fn stored_formats() -> Vec<CodeFormat> {
    const LEVELS: [i8; 16] = [-128, 127, 0, 1, -2, 3, 5, -8, 13, 21, -34, 55, 89, -90, 100, -7];
    let sizes = [(4, 16), (4, 32), (5, 32), (6, 16), (8, 32)];
    let mut formats = sizes.map(|(bits, group)| CodeFormat::plain(bits, group)).to_vec();
    formats.push(CodeFormat { levels: Some(&LEVELS), ..CodeFormat::plain(4, 32) });
    let headers = [
        (FloatType::F16, false, false),
        (FloatType::Bf16, false, false),
        (FloatType::F32, true, false),
        (FloatType::F16, false, true),
        (FloatType::F16, true, true),
    ];
    let with_headers = |format| {
        headers.map(|(scales, has_offsets, has_multipliers)| CodeFormat {
            scales,
            has_offsets,
            has_multipliers,
            ..format
        })
    };
    formats.into_iter().flat_map(with_headers).collect()
}

/// Output 0 has the least code throughout, and output 1 the greatest.
fn coded_row(format: CodeFormat, output: usize, inputs: usize) -> CodedRow {
    let (mut row, count) = (CodedRow::new(format, inputs), 1 << format.bits);
    let least = if format.has_offsets && format.bits < 8 { 0 } else { -count / 2 };
    for (code, x) in row.codes.iter_mut().zip(random(output as u64, inputs)) {
        let rank = ([0.0, 0.999].get(output).unwrap_or(&x.abs()) * count as f32) as i32 % count;
        *code = format.levels.map_or((least + rank) as i8, |levels| levels[rank as usize]);
    }
    for group in 0..row.factors.len() {
        let block = group * format.group / format.block();
        let offset = if format.has_offsets { block as f32 - 1.5 } else { 0.0 };
        row.factors[group] = [(1 + block + output) as f32 / 64.0, offset];
        if format.has_multipliers {
            row.multipliers[group] = [(group * 37 + output) as i8, (group * 11 + output) as i8];
        }
    }
    row
}

#[test]
fn stored_codes_are_kept_exactly_and_never_saturate() {
    // Enough rows that a panel is unpacked once for all of them.
    let (rows, outputs, inputs) = (25, 37, 512);
    // These inputs round to themselves, so nothing hides an overflow. The first row has one sign
    // throughout, and meets one output with the most negative code and one with the most positive.
    let mut full: Vec<f32> = random(1, rows * inputs).iter().map(|x| x.signum() * 127.0).collect();
    full[..inputs].fill(-127.0);
    // Bytes meet inputs whose neighbours add up to 127 at most.
    let pairs = [[-127.0, 0.0], [-64.0, -63.0], [127.0, -127.0], [1.0, 126.0]];
    let bounded: Vec<f32> =
        (0..rows * inputs / 2).flat_map(|n| pairs[n % (2 + n / inputs % 3)]).collect();
    for cpu in cpus(2) {
        for format in stored_formats() {
            let input = if format.bits == 8 || format.levels.is_some() { &bounded } else { &full };
            let row = |output| coded_row(format, output, inputs);
            let mut weights = vec![0.0; outputs * inputs];
            weights.chunks_mut(inputs).enumerate().for_each(|(at, out)| row(at).to_floats(out));
            for format in [format, format.in_short_blocks()] {
                let arena = &mut Arena::default();
                let matrix =
                    Matrix::from_codes(&cpu, arena, format, (outputs, inputs), row).unwrap();
                assert!(unpack(&matrix) == weights, "{format:?}");
                for input in [&input[..], &input[..3 * inputs]] {
                    let product = Product::of(&matrix).compute(&cpu.pool, input);
                    assert_close(&cpu, &product, &candle_product(input, &weights, inputs), 1e-5);
                }
            }
        }
    }
}

#[test]
fn inputs_that_line_up_with_the_weights_do_not_overflow() {
    for vector in hard_vectors() {
        // Each column gets each value once, so that balancing changes nothing.
        let weights: Vec<f32> = (0..64 * 64).map(|n| vector[(n / 64) ^ (n % 64)]).collect();
        let input: Vec<f32> = weights.iter().copied().chain(weights.iter().map(|w| -w)).collect();
        for cpu in cpus(1) {
            for (precision, _) in PRECISIONS {
                let matrix = pack(&cpu, precision, &weights, 64);
                let expected = candle_product(&input, &unpack(&matrix), 64);
                let peak = expected.iter().copied().fold(0.0, f32::max);
                let product = Product::of(&matrix).compute(&cpu.pool, &input);
                let is_close =
                    product.iter().zip(&expected).all(|(a, e)| (a - e).abs() < 0.02 * peak);
                assert!(is_close, "{precision:?} on {}", cpu.isa.name());
            }
        }
    }
}

#[test]
fn it_does_not_matter_how_a_scale_is_split_between_inputs_and_weights() {
    let (rows, outputs, inputs) = (5, 300, 128);
    for gain in [0.0, 1e-4, 50.0, 1e4] {
        let (mut input, mut weights) = (random(1, rows * inputs), random(2, outputs * inputs));
        // With no gain: a huge input that meets only zeros.
        let (of_input, of_weight) = if gain == 0.0 { (1e6, 0.0) } else { (gain, 1.0 / gain) };
        input.iter_mut().skip(7).step_by(64).for_each(|x| *x *= of_input);
        weights.iter_mut().skip(7).step_by(64).for_each(|w| *w *= of_weight);
        // One large output must not set the balance for the rest.
        weights[..inputs].iter_mut().for_each(|w| *w *= 1000.0);
        let others = |all: Vec<f32>| {
            all.chunks(outputs).flat_map(|row| row[1..].to_vec()).collect::<Vec<_>>()
        };
        let expected = others(candle_product(&input, &weights, inputs));
        for cpu in cpus(2) {
            for (precision, tolerance) in &PRECISIONS[3..] {
                let product = Product::of(&pack(&cpu, *precision, &weights, inputs))
                    .compute(&cpu.pool, &input);
                assert_close(&cpu, &others(product), &expected, *tolerance);
            }
        }
    }
}

#[test]
fn a_table_gives_the_rows_and_products_that_are_asked_for() {
    let (outputs, inputs, chosen) = (40, 100, [39, 0, 7, 7]);
    let (input, weights) = (random(1, inputs), random(2, outputs * inputs));
    let row_of = |output: usize| &weights[output * inputs..][..inputs];
    let expected = candle_product(&input, &chosen.map(row_of).concat(), inputs);
    for cpu in cpus(2) {
        let read_row = |output, row: &mut [f32]| row.copy_from_slice(row_of(output));
        let table =
            Table::from_floats(&cpu, &mut Arena::default(), (outputs, inputs), read_row).unwrap();
        assert_close(&cpu, &table.products(&input, &chosen.map(|n| n as u32)), &expected, 0.015);
        let mut row = vec![0.0; inputs];
        table.read_row(39, &mut row);
        assert_close(&cpu, &row, row_of(39), 0.01);
    }
}

#[test]
fn a_narrow_matrix_is_shared_among_32_threads_by_rows() {
    let cpu = cpus(32).next().unwrap();
    for (rows, outputs) in [(1, 1024), (16, 576), (128, 64)] {
        let matrix = pack(&cpu, Precision::Q8, &random(2, outputs * 64), 64);
        let product = || _ = Product::of(&matrix).compute(&cpu.pool, &random(1, rows * 64));
        let counts = Pool::job_counts(product);
        assert!(counts[0] == rows && counts[1] >= 32, "{counts:?}");
    }
}

#[test]
fn a_row_gives_the_same_bits_in_any_batch_on_any_threads() {
    // Long enough rows that the batch is cut into several blocks.
    let (rows, outputs, inputs) = (71, 35, 4100);
    let (input, weights) = (random(1, rows * inputs), random(2, outputs * inputs));
    for (alone, together) in cpus(1).zip(cpus(3)) {
        for (precision, _) in PRECISIONS {
            let matrix = pack(&together, precision, &weights, inputs);
            let one_by_one =
                input.chunks(inputs).flat_map(|row| Product::of(&matrix).compute(&alone.pool, row));
            let batched = Product::of(&matrix).compute(&together.pool, &input);
            assert_eq!(batched, one_by_one.collect::<Vec<_>>());
        }
    }
}

#[test]
#[cfg(target_arch = "aarch64")]
fn i8mm_gives_the_bits_of_plain_neon() {
    let (outputs, inputs) = (37, 512);
    let (input, weights) = (random(1, 25 * inputs), random(2, outputs * inputs));
    let products = |cpu: Cpu| {
        let floats = PRECISIONS.map(|(precision, _)| pack(&cpu, precision, &weights, inputs));
        let stored = stored_formats().into_iter().map(|format| {
            let row = |output| coded_row(format, output, inputs);
            Matrix::from_codes(&cpu, &mut Arena::default(), format, (outputs, inputs), row).unwrap()
        });
        let of_every_height = |matrix: Matrix| {
            [1, 2, 3, 4, 5, 6, 25]
                .map(|rows| Product::of(&matrix).compute(&cpu.pool, &input[..rows * inputs]))
        };
        stored.chain(floats).flat_map(of_every_height).flatten().map(f32::to_bits).collect()
    };
    let all: Vec<Vec<u32>> =
        cpus(2).filter(|cpu| cpu.isa.name().starts_with("neon")).map(products).collect();
    assert!(all.iter().all(|bits| *bits == all[0]));
}

#[test]
fn many_more_threads_than_jobs_give_the_same_bits() {
    for (alone, crowd) in cpus(1).zip(cpus(48)) {
        for (rows, outputs, inputs) in SHAPES {
            let (input, weights) = (random(1, 2 * rows * inputs), random(2, outputs * inputs));
            for (precision, _) in PRECISIONS {
                let [expected, actual] = [&alone, &crowd].map(|cpu| {
                    let matrix = pack(cpu, precision, &weights, inputs);
                    let before = Some(RowOp::Gate(Activation::Silu));
                    Product { before, ..Product::of(&matrix) }.compute(&cpu.pool, &input)
                });
                assert_eq!(actual, expected);
            }
        }
    }
}

#[test]
fn matrices_stack_only_if_they_share_an_instruction_set() {
    let weights = random(2, 8 * 64);
    for first in cpus(1) {
        for second in cpus(1) {
            let matrices = &[&first, &second].map(|cpu| pack(cpu, Precision::Q8, &weights, 64));
            let product = Product { matrices, ..Product::default() };
            let outcome = catch_unwind(AssertUnwindSafe(|| product.compute(&first.pool, &weights)));
            assert_eq!(outcome.is_ok(), first.isa.name() == second.isa.name());
        }
    }
}

#[test]
fn small_inputs_beside_an_outlier_are_not_rounded_away() {
    let (outputs, inputs) = (64, 64);
    let mut input: Vec<f32> = random(1, inputs).iter().map(|x| x * 0.1).collect();
    // Plain 8-bit rounding would have a step of 0.24 here, and so zero every other value.
    input[5] = 30.0;
    // The bounds on AVX2 double the step of a group that one value dominates.
    let limits = [(Precision::FullQ8, 0.25), (Precision::Q8, 0.5)];
    for (cpu, (precision, limit)) in
        limits.into_iter().flat_map(|it| cpus(1).map(move |cpu| (cpu, it)))
    {
        let matrix = pack(&cpu, precision, &random(2, outputs * inputs), inputs);
        let weights = unpack(&matrix);
        let mut product = Product::of(&matrix).compute(&cpu.pool, &input);
        let mut expected = candle_product(&input, &weights, inputs);
        for output in 0..outputs {
            product[output] -= 30.0 * weights[output * inputs + 5];
            expected[output] -= 30.0 * weights[output * inputs + 5];
        }
        assert!(relative_error(&product, &expected) < limit);
    }
}

#[test]
fn a_nan_or_zero_row_stays_in_its_row() {
    let mut input = random(1, 3 * 64);
    input[3] = f32::NAN;
    input[64..128].fill(0.0);
    for cpu in cpus(1) {
        for (precision, _) in PRECISIONS {
            let matrix = pack(&cpu, precision, &random(2, 8 * 64), 64);
            let product = Product::of(&matrix).compute(&cpu.pool, &input);
            assert!(product[..8].iter().all(|value| value.is_nan()));
            assert_eq!(product[8..16], [0.0; 8]);
            assert_eq!(product[16..], Product::of(&matrix).compute(&cpu.pool, &input[128..]));
        }
    }
}

#[test]
fn a_grouped_product_gives_each_choice_the_bits_of_a_plain_one() {
    const MATRICES: usize = 7;
    let (width, wide, before) = (70, 45, Some(RowOp::Gate(Activation::Silu)));
    for cpu in cpus(1).chain(cpus(3)) {
        for (precision, _) in PRECISIONS {
            let stack = |seed: u64, precision, outputs, inputs| -> Vec<Matrix> {
                let weights = |index| random(seed + index as u64, outputs * inputs);
                (0..MATRICES).map(|index| pack(&cpu, precision, &weights(index), inputs)).collect()
            };
            let up = [stack(10, precision, wide, width), stack(20, Precision::Q8, wide, width)];
            let down = [stack(30, precision, width, wide)];
            for (tokens, per_token) in [(1, 1), (1, 3), (5, 2), (40, 3)] {
                let (input, residual) = (random(1, tokens * width), random(2, tokens * width));
                let weights = random(3, tokens * per_token);
                // Some matrices get many rows, and others none.
                let choices: Vec<usize> = (0..weights.len()).map(|n| n * n % MATRICES).collect();

                let mut expected = residual.clone();
                for (choice, &matrix) in choices.iter().enumerate() {
                    let row = choice / per_token * width..(choice / per_token + 1) * width;
                    let widen = |stack: &Vec<Matrix>| {
                        Product::of(&stack[matrix]).compute(&cpu.pool, &input[row.clone()])
                    };
                    let narrow = Product { before, ..Product::of(&down[0][matrix]) };
                    let output = narrow.compute(&cpu.pool, &up.each_ref().map(widen).concat());
                    for (sum, value) in expected[row].iter_mut().zip(output) {
                        *sum += weights[choice] * value;
                    }
                }

                let routes = &Routes::new(&choices, per_token);
                let widened = GroupedProduct { before: None, stacks: &up, routes }
                    .of_tokens(&cpu.pool, &input);
                let routed =
                    GroupedProduct { before, stacks: &down, routes }.of_routed(&cpu.pool, &widened);
                let actual = routes.mix(&cpu.pool, &routed, &weights, Some(&residual));
                assert!(actual == expected, "{precision:?} on {}", cpu.isa.name());
            }
        }
    }
}
