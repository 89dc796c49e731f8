//! Reads `ucx.conf`: lines of `NAME=value`, as any editor saves them.
//!
//! A line is understood in one way or refused with its number; none is dropped in silence.
//!
//! A `[section]` may open with conditions such as `CPU model=Milan`. UCX ships such sections to tune
//! itself for some processors. They never apply here, and a section without conditions always does.

use std::path::Path;

use super::{Origin, Problem};
use crate::{Error, Result, Status};

/// What UCX lets a section depend on.
const CONDITIONS: [&str; 4] = ["CPU vendor", "CPU model", "Sys vendor", "Product name"];

/// One `NAME=value`.
#[derive(Clone, Debug)]
pub(super) struct Setting {
    pub variable: String,
    pub text: String,
    pub origin: Origin,
    /// Why it does not count, whatever it names.
    pub void: Option<Problem>,
}

pub(super) fn read(path: &Path, contents: &str) -> Result<Vec<Setting>> {
    let mut settings: Vec<Setting> = Vec::new();
    let mut condition = None;
    for (line, text) in (1..).zip(contents.lines()) {
        let origin = Origin::File { path: path.into(), line };
        match parse(text).map_err(|why| Error::new(Status::InvalidParam, format!("{origin}: {why}")))? {
            Line::Blank => {}
            Line::Section => condition = None,
            Line::Condition => condition = Some(trim(text).to_owned()),
            Line::Setting(variable, text) => {
                let void = condition.clone().map(|condition| Problem::Conditional { condition });
                for earlier in settings.iter_mut().filter(|earlier| void.is_none() && earlier.void.is_none())
                {
                    if earlier.variable == variable && earlier.text != text {
                        earlier.void = Some(Problem::Overridden { line });
                    }
                }
                settings.push(Setting { variable, text: text.into(), origin, void });
            }
        }
    }
    Ok(settings)
}

/// Takes off spaces, and the invisible marks that editors and web pages leave.
fn trim(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}' | '\u{1a}'))
}

fn is_blank(text: &str) -> bool {
    trim(text).is_empty() || trim(text).starts_with(['#', ';'])
}

enum Line<'a> {
    Blank,
    Section,
    Condition,
    Setting(String, &'a str),
}

fn parse(line: &str) -> Result<Line<'_>, String> {
    let line = trim(line);
    if is_blank(line) {
        return Ok(Line::Blank);
    }
    if line.contains('\0') {
        return Err("this is not text; save the file as UTF-8".into());
    }
    if line.starts_with('[') {
        return match line.split_once(']') {
            Some((_, rest)) if is_blank(rest) => Ok(Line::Section),
            _ => Err(format!("expected [section] on a line of its own, found {line:?}")),
        };
    }
    let malformed = || format!("expected UCX_NAME=value, found {line:?}; a comment starts with #");
    let (name, value) = line.split_once(['=', ':']).ok_or_else(malformed)?;
    let name = trim(name.strip_prefix("export ").unwrap_or(name));
    if CONDITIONS.iter().any(|condition| condition.eq_ignore_ascii_case(name)) {
        return Ok(Line::Condition);
    }
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
        return Err(malformed());
    }
    let name = name.to_ascii_uppercase();
    if !name.starts_with("UCX_") && !name.contains("_UCX_") {
        return Err(format!("{name} is not a variable of UCX; did you mean UCX_{name}?"));
    }
    let value = unquote(value).map_err(|why| format!("the value of {name} {why}"))?;
    Ok(Line::Setting(name, value))
}

/// What follows `=`, without its quotes and its comment.
fn unquote(text: &str) -> Result<&str, &'static str> {
    const QUOTES: [(char, char); 4] = [('"', '"'), ('\'', '\''), ('“', '”'), ('‘', '’')];
    for (open, close) in QUOTES {
        if let Some(inside) = trim(text).strip_prefix(open) {
            let (value, rest) = inside.split_once(close).ok_or("lacks its closing quote")?;
            return if is_blank(rest) { Ok(trim(value)) } else { Err("goes on after its closing quote") };
        }
    }
    let comment = text.match_indices(['#', ';']).find(|&(at, _)| text[..at].ends_with(char::is_whitespace));
    let value = trim(comment.map_or(text, |(at, _)| &text[..at]));
    if value.contains(|c| QUOTES.iter().any(|&(open, close)| c == open || c == close)) {
        Err("has a stray quote; put quotes round all of it, or none")
    } else if value.contains('#') {
        Err("has a # in it; put a space before a comment, or quotes round the value")
    } else if value.split_whitespace().skip(1).any(|word| word.starts_with("UCX_")) {
        Err("runs into another setting; give each its own line")
    } else if value.ends_with('\\') {
        Err("ends in a backslash; keep a value on one line")
    } else {
        Ok(value)
    }
}
