use candle_core::{Result, Tensor};
use cpu_kernels::EntryType::{self, F32, I8, I16};
use cpu_kernels::{Area, AttentionPlan, CachedHeads, Cpu, HeadShape, Pages, Place, Pool, Scoring};

use crate::{assert_close, cpus, hard_vectors, random, tensor, values};

const SCALE: f32 = 0.4;
/// Those of keys and values, and the error that they allow.
const ENTRIES: [([EntryType; 2], f32); 4] =
    [([F32; 2], 1e-5), ([I16; 2], 1e-3), ([I16, I8], 0.015), ([I8; 2], 0.025)];

fn shape(
    query_heads: usize,
    kv_heads: usize,
    head_dim: usize,
    [keys, values]: [EntryType; 2],
) -> HeadShape {
    HeadShape { query_heads, kv_heads, head_dim, keys, values }
}

/// With room for another layer in front.
fn pages(shape: HeadShape, count: usize) -> Pages {
    Pages::new(2 * shape.kv_heads * shape.head_words(), count).unwrap()
}

fn row_len(shape: HeadShape) -> usize {
    (shape.query_heads + 2 * shape.kv_heads) * shape.head_dim
}

fn places(pages: &[u32], positions: std::ops::Range<usize>) -> Vec<Place<'_>> {
    positions.map(|position| Place { pages, position }).collect()
}

fn store_and_attend(
    cpu: &Cpu,
    (cache, shape): (&mut Pages, HeadShape),
    places: &[Place],
    qkv: &[f32],
    window: Option<usize>,
) -> Vec<f32> {
    let words = shape.head_words();
    let area = |head| Area { member: 0, start: (shape.kv_heads + head) * words, words };
    let areas = &(0..shape.kv_heads).map(area).collect::<Vec<_>>();
    let channels = 0..2 * shape.kv_heads * shape.head_dim;
    // Uneven, but for heads of 64, whose tests place their values with care.
    let size =
        |channel: usize| if shape.head_dim == 64 { 0.5 } else { 1.0 + (channel % 7) as f32 / 20.0 };
    let heads = CachedHeads { shape, areas, sizes: &channels.map(size).collect::<Vec<_>>() };
    heads.store(cpu, cache, places, qkv);
    let plan = AttentionPlan::new(places, shape, window, cpu.pool.threads());
    heads.attend(cpu, cache, &plan, qkv, Scoring { scale: SCALE, sinks: None })
}

fn candle_attention(shape: HeadShape, qkv: &[f32], window: Option<usize>) -> Result<Vec<f32>> {
    let tokens = qkv.len() / row_len(shape);
    let heads = tensor(qkv, (tokens, row_len(shape) / shape.head_dim, shape.head_dim));
    let head = |index: usize| heads.get_on_dim(1, index)?.contiguous();
    let mask = (0..tokens * tokens).map(|i| {
        let (query, key) = (i / tokens, i % tokens);
        let seen = key <= query && window.is_none_or(|window| query - key < window);
        if seen { 0.0 } else { f32::NEG_INFINITY }
    });
    let mask = tensor(&mask.collect::<Vec<_>>(), (tokens, tokens));
    let outputs = (0..shape.query_heads).map(|index| {
        let key = shape.query_heads + index / (shape.query_heads / shape.kv_heads);
        let scores = ((head(index)?.matmul(&head(key)?.t()?)? * f64::from(SCALE))? + &mask)?;
        candle_nn::ops::softmax_last_dim(&scores)?.matmul(&head(key + shape.kv_heads)?)
    });
    Ok(values(&Tensor::cat(&outputs.collect::<Result<Vec<_>>>()?, 1)?))
}

#[test]
fn attention_matches_candle_on_scattered_pages() {
    for (query_heads, kv_heads, head_dim) in
        [(6, 2, 64), (3, 3, 10), (7, 1, 40), (2, 1, 96), (4, 2, 128)]
    {
        for (entries, tolerance) in ENTRIES {
            for window in [None, Some(1), Some(8), Some(40)] {
                let shape = shape(query_heads, kv_heads, head_dim, entries);
                let qkv = random(1, 75 * row_len(shape));
                let expected = candle_attention(shape, &qkv, window).unwrap();
                for cpu in cpus(2) {
                    let cache = (&mut pages(shape, 5), shape);
                    let places = places(&[4, 0, 2], 0..75);
                    let actual = store_and_attend(&cpu, cache, &places, &qkv, window);
                    assert_close(&cpu, &actual, &expected, tolerance);
                }
            }
        }
    }
}

#[test]
fn queries_that_line_up_with_their_keys_do_not_overflow() {
    let shape = shape(1, 1, 64, [I8; 2]);
    for vector in hard_vectors() {
        let length = vector.iter().map(|x| x * x).sum::<f32>().sqrt();
        // Keys along the query and against it, and values at the ends of their range.
        let row = |token: usize| {
            let sign = if token.is_multiple_of(3) { -1.0 } else { 1.0 };
            let query = vector.iter().map(|x| x * 2.0 / length);
            let values = (0..64).map(move |at| if at < 32 { 1.0 } else { sign });
            query.clone().chain(query.map(move |x| x * sign)).chain(values)
        };
        let qkv: Vec<f32> = (0..70).flat_map(row).collect();
        let expected = candle_attention(shape, &qkv, None).unwrap();
        for cpu in cpus(1) {
            let cache = (&mut pages(shape, 3), shape);
            let actual = store_and_attend(&cpu, cache, &places(&[0, 1, 2], 0..70), &qkv, None);
            assert_close(&cpu, &actual, &expected, 0.02);
        }
    }
}

#[test]
fn a_token_gives_the_same_bits_whoever_shares_its_pages() {
    ENTRIES.into_iter().for_each(|(entries, _)| check_sharing(shape(6, 2, 24, entries)));
}

fn check_sharing(shape: HeadShape) {
    let len = row_len(shape);
    let (prefix, tails) = (random(1, 70 * len), random(2, 3 * len));
    let tables = [[0, 1, 2], [0, 1, 3], [0, 1, 4]];
    for (alone, together) in cpus(1).zip(cpus(3)) {
        for window in [None, Some(20)] {
            let cache = &mut pages(shape, 5);
            let prompt = places(&tables[0], 0..70);
            let mut run = |cpu, places: &[Place], qkv: &[f32]| {
                store_and_attend(cpu, (&mut *cache, shape), places, qkv, window)
            };
            let mut one_by_one = Vec::new();
            for (place, qkv) in prompt.iter().zip(prefix.chunks(len)) {
                one_by_one.extend(run(&alone, &[*place], qkv));
            }
            assert_eq!(run(&together, &prompt, &prefix), one_by_one);

            let last = places(&tables[0], 70..71);
            let expected: Vec<f32> =
                tails.chunks(len).flat_map(|t| run(&alone, &last, t)).collect();
            cache.copy(&together, 2, 3);
            cache.copy(&together, 2, 4);
            let branches = tables.each_ref().map(|pages| Place { pages, position: 70 });
            // It must leave alone what was stored or copied before it.
            cache.fault_in(&together, branches.map(Place::page));
            let actual = store_and_attend(&together, (cache, shape), &branches, &tails, window);
            assert_eq!(actual, expected);
        }
    }
}

#[test]
fn a_long_context_gives_the_same_bits_on_32_threads() {
    const PROMPT: usize = 700;
    let table: Vec<u32> = (0..23).rev().collect();
    for (alone, crowd) in cpus(1).zip(cpus(32)) {
        for shape in
            [shape(6, 2, 40, [I8; 2]), shape(2, 1, 24, [F32; 2]), shape(3, 3, 10, [I16; 2])]
        {
            let (cache, len) = (&mut pages(shape, table.len()), row_len(shape));
            let qkv = random(1, PROMPT * len);
            for window in [None, Some(300)] {
                let all = places(&table, 0..PROMPT);
                let expected = store_and_attend(&alone, (cache, shape), &all, &qkv, window);
                let width = expected.len() / PROMPT;
                for rows in [699..700, 671..672, 510..515, 254..258, 600..640] {
                    let qkv = &qkv[rows.start * len..rows.end * len];
                    let actual =
                        store_and_attend(&crowd, (cache, shape), &all[rows.clone()], qkv, window);
                    assert_eq!(actual, expected[rows.start * width..rows.end * width]);
                }
            }
        }
    }
}

#[test]
fn every_fork_at_a_long_context_has_jobs_for_32_threads() {
    const CONTEXT: usize = 6000;
    let (cpu, table) = (cpus(32).next().unwrap(), (0..200).collect::<Vec<u32>>());
    // SmolLM2-360M and 1.7B, Qwen3.5-0.8B and Gemma 3 1B.
    for (query_heads, kv_heads, head_dim) in [(15, 5, 64), (32, 32, 64), (8, 2, 256), (4, 1, 256)] {
        let shape = shape(query_heads, kv_heads, head_dim, [I8; 2]);
        let cache = &mut pages(shape, table.len());
        for rows in [1, 2, 8, 16, 128] {
            let (places, qkv) =
                (places(&table, CONTEXT..CONTEXT + rows), random(1, rows * row_len(shape)));
            let counts = Pool::job_counts(|| {
                store_and_attend(&cpu, (cache, shape), &places, &qkv, None);
            });
            let (stored, attended) = counts.split_first().unwrap();
            assert_eq!(*stored, 2 * kv_heads * (CONTEXT % 32 + rows).div_ceil(32));
            assert!(attended.iter().min() >= Some(&32), "{shape:?}, {rows} rows: {counts:?}");
        }
    }
    // A page of the 360M model, to be touched and copied.
    let mut pages = Pages::new(32 * 5 * shape(15, 5, 64, [I8; 2]).head_words(), 2).unwrap();
    assert!(Pool::job_counts(|| pages.copy(&cpu, 0, 1)).iter().min() >= Some(&32));
}

#[test]
fn huge_and_nan_entries_leave_the_cache_finite() {
    let shapes = ENTRIES.map(|(entries, _)| shape(1, 1, 64, entries));
    for (cpu, shape) in shapes.into_iter().flat_map(|shape| cpus(1).map(move |cpu| (cpu, shape))) {
        let cache = &mut pages(shape, 1);
        let poison = vec![f32::NAN; 32 * row_len(shape)];
        store_and_attend(&cpu, (cache, shape), &places(&[0], 0..32), &poison, None);
        // Scores of 64 × 100 × 100 would overflow f16, and so would the value.
        let row = [[100.0; 64], [100.0; 64], [70_000.0; 64]].concat();
        let output =
            store_and_attend(&cpu, (cache, shape), &places(&[0], 0..2), &row.repeat(2), None);
        assert_close(&cpu, &output, &[70_000.0; 128], 1e-3);
    }
}
