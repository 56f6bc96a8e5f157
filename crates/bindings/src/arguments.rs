//! Python values to the engine's types, with errors that name the field.

use std::path::PathBuf;
use std::sync::Arc;

use cpu_looper::{Grammar, Options, SamplingParams, Submission, Thinking};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyMapping, PySequence, PyString};

use crate::communicator::PythonCommunicator;
use crate::errors::{RequestError, to_python};

// Lists are copied before the engine checks them, and a short expression can stand for a huge one.
const MAX_LIST_IDS: usize = 1 << 22;
const MAX_LIST_BYTES: usize = 16 << 20;

/// A value with the name under which it was given.
pub struct Field<'py> {
    name: String,
    value: Bound<'py, PyAny>,
}

impl<'py> Field<'py> {
    pub fn new(name: impl Into<String>, value: Bound<'py, PyAny>) -> Self {
        Self { name: name.into(), value }
    }

    fn refusal(&self, kind: &str) -> PyErr {
        RequestError::new_err(format!(
            "{} must be {kind}, not {:.80}",
            self.name,
            format!("{:?}", self.value)
        ))
    }

    fn excess(&self, limit: usize, unit: &str) -> PyErr {
        RequestError::new_err(format!("{} holds more than {limit} {unit}", self.name))
    }

    fn read<T: FromPyObjectOwned<'py>>(&self, kind: &str) -> PyResult<T> {
        self.value.extract().map_err(|_| self.refusal(kind))
    }

    /// Python counts `True` as 1, but a caller who passes it for a number has slipped.
    fn numeric<T: FromPyObjectOwned<'py>>(&self, kind: &str) -> PyResult<T> {
        if self.value.is_instance_of::<PyBool>() {
            Err(self.refusal(kind))
        } else {
            self.read(kind)
        }
    }

    fn count(&self) -> PyResult<usize> {
        let is_huge = self.value.gt(usize::MAX).unwrap_or(false);
        self.numeric(if is_huge { "below 2**64" } else { "a whole number that is not negative" })
    }

    fn number(&self) -> PyResult<f64> {
        self.numeric("a number")
    }

    /// OpenAI's clients send signed seeds.
    fn seed(&self) -> PyResult<u64> {
        let signed = self.numeric::<i64>("").map(i64::cast_unsigned);
        signed.or_else(|_| self.numeric("a whole number of 64 bits"))
    }

    fn flag(&self) -> PyResult<bool> {
        self.read("True or False")
    }

    pub fn token_id(&self) -> PyResult<u32> {
        self.numeric("a token id")
    }

    pub fn text(&self) -> PyResult<String> {
        self.read("a string of valid Unicode")
    }

    fn texts(&self) -> PyResult<Vec<String>> {
        let refusal = || self.refusal("a list of strings of valid Unicode");
        let list = self.value.cast::<PySequence>().ok().filter(|l| !l.is_instance_of::<PyString>());
        let (mut texts, mut bytes) = (Vec::new(), 0);
        for item in list.ok_or_else(refusal)?.try_iter()? {
            let text: String = item?.extract().map_err(|_| refusal())?;
            bytes += size_of::<String>() + text.len();
            if bytes > MAX_LIST_BYTES {
                return Err(self.excess(MAX_LIST_BYTES, "bytes"));
            }
            texts.push(text);
        }
        Ok(texts)
    }

    pub fn token_ids(&self) -> PyResult<Vec<u32>> {
        self.list("token ids", Field::token_id)
    }

    fn list<T>(&self, kind: &str, read: fn(&Self) -> PyResult<T>) -> PyResult<Vec<T>> {
        let items =
            self.value.try_iter().map_err(|_| self.refusal(&format!("a list of {kind}")))?;
        let mut item = Field::new(format!("each item of {}", self.name), self.value.clone());
        // Not `collect`, which would ask a huge range for a length that it cannot give.
        let mut ids = Vec::new();
        for value in items {
            if ids.len() == MAX_LIST_IDS {
                return Err(self.excess(MAX_LIST_IDS, kind));
            }
            item.value = value?;
            ids.push(read(&item)?);
        }
        Ok(ids)
    }

    fn entries(&self) -> PyResult<Vec<(Bound<'py, PyAny>, Bound<'py, PyAny>)>> {
        self.value.cast::<PyMapping>().map_err(|_| self.refusal("a dict"))?.items()?.extract()
    }

    /// The entries of a mapping, but those that are `None`, which means the default.
    fn fields(&self) -> PyResult<Vec<Field<'py>>> {
        let set = self.entries()?.into_iter().filter(|(_, value)| !value.is_none());
        Ok(set.map(|(name, value)| Field::new(name.to_string(), value)).collect())
    }

    fn biases(&self) -> PyResult<Vec<(u32, f64)>> {
        let read = |(token, bias)| {
            let token = Field::new("each key of logit_bias", token).token_id()?;
            Ok((token, Field::new("each value of logit_bias", bias).number()?))
        };
        self.entries()?.into_iter().map(read).collect()
    }

    fn thinking(&self) -> PyResult<Thinking> {
        let part = |name: &str| PyResult::Ok(Field::new(name, self.value.getattr(name)?));
        Ok(Thinking {
            start: part("start")?.text()?,
            end: part("end")?.text()?,
            header_end: part("header_end")?.read("a string or None")?,
            open: part("open")?.flag()?,
            keeps_markers: part("keeps_markers")?.flag()?,
            closings: part("closings")?.read("lists of token ids")?,
        })
    }

    fn grammar(&self) -> PyResult<Grammar> {
        match &self.fields()?[..] {
            [field] if field.name == "json" => Ok(Grammar::Json(field.text()?)),
            [field] if field.name == "regex" => Ok(Grammar::Regex(field.text()?)),
            [field] if field.name == "choice" => Ok(Grammar::Choice(field.texts()?)),
            [field] if field.name == "grammar" => Ok(Grammar::Lark(field.text()?)),
            _ => Err(self.refusal("exactly one of json, regex, choice and grammar")),
        }
    }
}

/// Sets the given fields of a request. `None` sets one to its default.
pub fn set_sampling_fields(
    Submission { params, hidden_layers, .. }: &mut Submission,
    fields: Option<&Bound<'_, PyDict>>,
) -> PyResult<()> {
    for (name, value) in fields.into_iter().flatten() {
        let field = Field::new(name.to_string(), value);
        macro_rules! set_one_of {
            ($($name:ident = $value:expr,)+) => {
                match field.name.as_str() {
                    $(stringify!($name) if field.value.is_none() => {
                        params.$name = SamplingParams::default().$name
                    }
                    stringify!($name) => params.$name = $value,)+
                    "hidden_layers" if field.value.is_none() => hidden_layers.clear(),
                    "hidden_layers" => *hidden_layers = field.list("layer counts", Field::count)?,
                    name => {
                        return Err(RequestError::new_err(format!("there is no sampling field {name:?}")));
                    }
                }
            };
        }
        set_one_of! {
            max_tokens = Some(field.count()?),
            min_tokens = field.count()?,
            temperature = Some(field.number()?),
            top_k = Some(field.count()?),
            top_p = Some(field.number()?),
            min_p = Some(field.number()?),
            repetition_penalty = field.number()?,
            frequency_penalty = field.number()?,
            presence_penalty = field.number()?,
            logit_bias = field.biases()?,
            seed = Some(field.seed()?),
            n = field.count()?,
            stop = field.texts()?,
            stop_line = Some(field.text()?),
            stop_token_ids = field.token_ids()?,
            end_id = Some(field.token_id()?),
            ignore_eos = field.flag()?,
            logprobs = Some(field.count()?),
            prompt_logprobs = Some(field.count()?),
            return_context_logits = field.flag()?,
            logits_from = Some(field.numeric("a whole number")?),
            skip_special_tokens = field.flag()?,
            thinking = Some(field.thinking()?),
            max_thinking_tokens = Some(field.count()?),
            stop_in_thinking = field.flag()?,
            sample_index = field.count()?,
            resume = field.token_ids()?,
            guided_decoding = Some(field.grammar()?),
        }
    }
    Ok(())
}

pub fn options(fields: Bound<'_, PyAny>) -> PyResult<Options> {
    let mut options = Options::default();
    for field in Field::new("options", fields).fields()? {
        match field.name.as_str() {
            "quantization" => options.quantization = field.text()?.parse().map_err(to_python)?,
            "num_threads" => options.num_threads = Some(field.count()?),
            "max_batch_size" => options.max_batch_size = field.count()?,
            "max_num_tokens" => options.max_num_tokens = field.count()?,
            "max_seq_len" => options.max_seq_len = Some(field.count()?),
            "kv_cache_bytes" => options.kv_cache_bytes = Some(field.count()?),
            "kv_cache_bits" => options.kv_cache_bits = Some(field.count()?),
            "enable_prefix_caching" => options.enable_prefix_caching = field.flag()?,
            "enable_speculation" => options.enable_speculation = field.flag()?,
            "draft_model" => options.draft_model = Some(field.read::<PathBuf>("a path")?),
            "tokenizer" => options.tokenizer = Some(field.read::<PathBuf>("a path")?),
            "communicator" => {
                options.communicator = Some(Arc::new(PythonCommunicator::new(field.value)?))
            }
            name => {
                return Err(RequestError::new_err(format!("there is no engine option {name:?}")));
            }
        }
    }
    Ok(options)
}
