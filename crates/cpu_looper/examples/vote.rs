//! Eight samples of one prompt, which is computed once.
//!
//! `cargo run --release -p cpu_looper --example vote -- MODEL_FOLDER_OR_GGUF "The capital of France is"`

use cpu_looper::{Finish, Looper, Options, SamplingParams};

const SAMPLES: usize = 8;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, model, prompt] = &arguments[..] else { return Err("usage: vote MODEL PROMPT".into()) };

    let looper = Looper::new(model.as_ref(), &Options::default())?;
    let params = SamplingParams {
        n: SAMPLES,
        temperature: Some(0.8),
        max_tokens: Some(16),
        seed: Some(0),
        ..Default::default()
    };
    looper.submit(vec![(looper.tokenizer().encode(prompt, true)?, params)])?;

    let (mut texts, mut unfinished) = (vec![String::new(); SAMPLES], SAMPLES);
    while unfinished > 0 {
        for step in looper.pull_tokens(None)? {
            texts[step.index] += &step.text;
            match step.finish {
                Some(Finish::Failed(cause)) => return Err(cause.into()),
                Some(_) => unfinished -= 1,
                None => {}
            }
        }
    }
    texts.iter().for_each(|text| println!("{text:?}"));
    println!("{:?}", looper.stats()?);
    Ok(())
}
