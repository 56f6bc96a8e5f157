//! Typed access to settings, with errors that name them.

use serde_json::{Map, Value};

use crate::{Error, Result};

/// No real dimension comes near this, and a product of two such cannot overflow.
const MAX_SIZE: u64 = 1 << 28;

/// Named settings, from a JSON file or a GGUF header. Null counts as absent.
#[derive(Clone, Default)]
pub(super) struct Fields(pub Map<String, Value>);

impl Fields {
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.0.get(name).filter(|value| !value.is_null())
    }

    fn typed<'a, T>(
        &'a self,
        name: &str,
        kind: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let wrong = |value: &Value| {
            Error::Load(format!("{name} must be {kind}, not {:.80}", value.to_string()))
        };
        self.get(name).map(|value| read(value).ok_or_else(|| wrong(value))).transpose()
    }

    /// A whole number, perhaps zero.
    pub fn count(&self, name: &str) -> Result<Option<usize>> {
        self.typed(name, "a whole number below 2^28", as_count)
    }

    pub fn size(&self, name: &str) -> Result<Option<usize>> {
        self.typed(name, "a whole number from 1 to 2^28", |value| {
            as_count(value).filter(|&n| n > 0)
        })
    }

    pub fn required_size(&self, name: &str) -> Result<usize> {
        self.size(name)?.ok_or_else(|| missing(name))
    }

    pub fn positive(&self, name: &str) -> Result<Option<f64>> {
        self.typed(name, "a positive number", as_positive)
    }

    pub fn required_positive(&self, name: &str) -> Result<f64> {
        self.positive(name)?.ok_or_else(|| missing(name))
    }

    pub fn flag(&self, name: &str) -> Result<Option<bool>> {
        self.typed(name, "true or false", Value::as_bool)
    }

    pub fn text(&self, name: &str) -> Result<Option<&str>> {
        self.typed(name, "a string", Value::as_str)
    }

    pub fn object(&self, name: &str) -> Result<Option<Fields>> {
        self.typed(name, "an object", |value| value.as_object().cloned().map(Fields))
    }

    pub fn list<'a, T>(
        &'a self,
        name: &str,
        kind: &str,
        item: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<Vec<T>>> {
        self.typed(name, &format!("a list of {kind}"), |value| {
            value.as_array()?.iter().map(&item).collect()
        })
    }

    /// One token id or a list of them.
    pub fn token_ids(&self, name: &str) -> Result<Vec<u32>> {
        let ids = self.typed(name, "a token id or a list of them", |value| {
            let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            items.iter().map(Value::as_i64).collect::<Option<Vec<_>>>()
        })?;
        // Some configs write -1 for "none".
        Ok(ids.into_iter().flatten().filter_map(|id| id.try_into().ok()).collect())
    }
}

fn as_count(value: &Value) -> Option<usize> {
    value.as_u64().filter(|&count| count <= MAX_SIZE).map(|count| count as usize)
}

pub(super) fn as_positive(value: &Value) -> Option<f64> {
    value.as_f64().filter(|&number| number > 0.0)
}

pub(super) fn missing(name: &str) -> Error {
    Error::Load(format!("{name} is missing"))
}
