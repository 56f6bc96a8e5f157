//! The kinds of grammar that a request may give, and their translation for llguidance.

use llguidance::api::TopLevelGrammar;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Error, Result};

const MAX_GRAMMAR_BYTES: usize = 256 << 10;
// Time and memory grow with the square of the parts in a row that may each be left out.
const MAX_OPTIONAL_PROPERTIES: usize = 1024;
const MAX_OPTIONAL_MARKS: usize = 4096;

/// What the whole of an output must match.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Grammar {
    /// A JSON schema, as text.
    Json(String),
    Regex(String),
    Choice(Vec<String>),
    /// A context-free grammar in llguidance's dialect of Lark.
    Lark(String),
}

impl Grammar {
    /// Its bytes, unless it is too large to compile.
    pub(super) fn checked_size(&self) -> Result<usize, String> {
        let size = match self {
            Self::Json(text) | Self::Regex(text) | Self::Lark(text) => text.len(),
            Self::Choice(choices) => choices.iter().map(|choice| choice.len() + 1).sum(),
        };
        if size > MAX_GRAMMAR_BYTES {
            return Err(format!("it has {size} bytes, and the limit is {MAX_GRAMMAR_BYTES}"));
        }
        if let Self::Regex(text) | Self::Lark(text) = self {
            let marks = |rule: &str| rule.matches(['?', '*']).count();
            let most = match self {
                Self::Lark(_) => text.lines().map(marks).max().unwrap_or(0),
                _ => marks(text),
            };
            if most > MAX_OPTIONAL_MARKS {
                return Err(format!(
                    "a rule has {most} of ? and *; the limit is {MAX_OPTIONAL_MARKS}"
                ));
            }
        }
        Ok(size)
    }

    pub(super) fn translate(&self) -> Result<TopLevelGrammar, String> {
        Ok(match self {
            Self::Json(text) => TopLevelGrammar::from_json_schema(compact(text)?),
            Self::Regex(pattern) => TopLevelGrammar::from_regex(pattern),
            Self::Choice(choices) if choices.is_empty() => return Err("choice is empty".into()),
            Self::Choice(choices) => {
                let literals: Vec<_> = choices.iter().map(|choice| lark_literal(choice)).collect();
                TopLevelGrammar::from_lark(format!(
                    "start: CHOICE\nCHOICE: {}",
                    literals.join(" | ")
                ))
            }
            Self::Lark(text) => TopLevelGrammar::from_lark(text.clone()),
        })
    }
}

/// `text` as a string in a Lark grammar.
pub fn lark_literal(text: &str) -> String {
    // Lark's strings are JSON's, except that they forbid a raw DEL.
    json!(text).to_string().replace('\x7f', r"\u007f")
}

/// A JSON schema with the bound on whitespace that [`Grammar::Json`] gets, for use inside a Lark
/// grammar. Its keys keep their order, and its own `x-guidance` settings stand.
pub fn compact_json_schema(schema: &str) -> Result<String> {
    compact(schema).map(|schema| schema.to_string()).map_err(|cause| Error::Request(failure(cause)))
}

/// Given free whitespace, a small model pads until it runs out of tokens.
fn compact(text: &str) -> Result<Value, String> {
    let mut schema = serde_json::from_str(text).map_err(|e| format!("not JSON: {e}"))?;
    check_properties(&schema)?;
    let Value::Object(fields) = &mut schema else {
        return Err("a JSON schema must be an object".into());
    };
    if let Value::Object(options) = fields.entry("x-guidance").or_insert(json!({})) {
        options.entry("whitespace_flexible").or_insert(json!(false));
        options.entry("item_separator").or_insert(json!(", ?"));
        options.entry("key_separator").or_insert(json!(": ?"));
    }
    Ok(schema)
}

/// The parser has bounded the depth of `schema`.
fn check_properties(schema: &Value) -> Result<(), String> {
    let listed = schema["properties"].as_object().map_or(0, |properties| properties.len());
    let optional = listed.saturating_sub(schema["required"].as_array().map_or(0, Vec::len));
    if optional > MAX_OPTIONAL_PROPERTIES {
        let limit = MAX_OPTIONAL_PROPERTIES;
        return Err(format!("an object has {optional} optional properties; the limit is {limit}"));
    }
    match schema {
        Value::Object(fields) => fields.values().try_for_each(check_properties),
        Value::Array(items) => items.iter().try_for_each(check_properties),
        _ => Ok(()),
    }
}

pub(super) fn failure(cause: impl std::fmt::Display) -> String {
    format!("guided_decoding: {cause}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_compact_schema_keeps_its_order_and_its_own_settings() {
        let schema = r#"{"z": 1, "x-guidance": {"key_separator": ":"}, "a": 2}"#;
        let options = r#"{"key_separator":":","whitespace_flexible":false,"item_separator":", ?"}"#;
        assert_eq!(
            compact_json_schema(schema),
            Ok(format!(r#"{{"z":1,"x-guidance":{options},"a":2}}"#))
        );
        let refusal = Error::Request("guided_decoding: a JSON schema must be an object".into());
        assert_eq!(compact_json_schema("[]"), Err(refusal));
    }

    #[test]
    fn a_literal_escapes_only_what_lark_forbids() {
        assert_eq!(lark_literal("é\"\n\x7f"), r#""é\"\n\u007f""#);
    }
}
