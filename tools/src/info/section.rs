//! One answer of the program, built up as text and as JSON together so that the two say the same.

use std::fmt::Display;

use serde_json::{Map, Value};

/// How wide the labels of a list of facts are.
const LABEL_WIDTH: usize = 24;

#[derive(Default)]
pub struct Section {
    pub lines: Vec<String>,
    pub json: Map<String, Value>,
}

impl Section {
    /// A section whose text opens with a title.
    pub fn titled(title: impl Display) -> Self {
        Self::default().comment("").comment(title).comment("")
    }

    /// Text that is not in the JSON. Like UCX's, it starts with `#`.
    pub fn comment(mut self, text: impl Display) -> Self {
        self.lines.extend(text.to_string().split('\n').map(|line| format!("# {line}").trim_end().to_owned()));
        self
    }

    /// A value that is only in the JSON.
    pub fn value(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.json.insert(key.to_owned(), value.into());
        self
    }

    /// A labelled line that shows `text`, and `value` under `key`.
    pub fn shown(self, key: &str, value: impl Into<Value>, label: &str, text: impl Display) -> Self {
        self.value(key, value).comment(format_args!("{label:>LABEL_WIDTH$}: {text}"))
    }

    /// A labelled line that shows `value` itself.
    pub fn fact(self, key: &str, label: &str, value: impl Into<Value> + Display) -> Self {
        let text = value.to_string();
        self.shown(key, value, label, text)
    }

    /// The text of each of `parts`, and a list of them under `key`.
    pub fn list(mut self, key: &str, parts: impl IntoIterator<Item = Self>) -> Self {
        let mut values = Vec::new();
        for part in parts {
            self.lines.extend(part.lines);
            values.push(Value::Object(part.json));
        }
        self.value(key, values)
    }
}
