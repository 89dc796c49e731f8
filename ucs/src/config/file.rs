//! Reads `ucx.conf`: lines of `NAME=value`, as any editor saves them.
//!
//! A line is understood in one way, or passed over with a finding that has its number.
//!
//! A `[section]` may open with conditions such as `CPU model=Milan`, and then counts only where all of them hold.

use std::path::Path;

use super::{Finding, Origin, Problem, conditions};

/// One `NAME=value`.
#[derive(Clone, Debug)]
pub(super) struct Setting {
    pub variable: String,
    pub text: String,
    pub origin: Origin,
    /// Why it does not count, whatever it names.
    pub void: Option<Problem>,
}

impl Setting {
    pub fn finding(&self, problem: Problem) -> Finding {
        Finding { variable: self.variable.clone(), origin: self.origin.clone(), problem }
    }
}

/// The file's settings, and a finding for each line that cannot be read.
pub(super) fn read(path: &Path, contents: &str) -> (Vec<Setting>, Vec<Finding>) {
    let (mut settings, mut strays) = (Vec::<Setting>::new(), Vec::new());
    let stray = |line, variable: &str, why| {
        let origin = Origin::File { path: path.into(), line };
        Finding { variable: variable.into(), origin, problem: Problem::Malformed { why } }
    };
    let (mut is_conditional, mut unmet) = (false, None);
    for (line, text) in (1..).zip(contents.lines()) {
        if text.contains('\0') {
            strays.push(stray(line, "the rest", "this is not text; save the file as UTF-8".into()));
            break;
        }
        match parse(text) {
            Err(why) => strays.push(stray(line, "the line", why)),
            Ok(Line::Blank) => {}
            Ok(Line::Section) => (is_conditional, unmet) = (false, None),
            Ok(Line::Condition { holds }) => {
                is_conditional = true;
                unmet = unmet.or_else(|| (!holds).then(|| trim(text).to_owned()));
            }
            Ok(Line::Setting(variable, text)) => {
                let void = unmet.clone().map(|condition| Problem::Conditional { condition });
                // A section for some hosts is there to override what holds for all.
                for earlier in settings.iter_mut().filter(|earlier| !is_conditional && earlier.void.is_none())
                {
                    if earlier.variable == variable && earlier.text != text {
                        earlier.void = Some(Problem::Overridden { line });
                    }
                }
                let origin = Origin::File { path: path.into(), line };
                settings.push(Setting { variable, text: text.into(), origin, void });
            }
        }
    }
    (settings, strays)
}

/// Takes off spaces, and the invisible marks that editors and web pages leave.
fn trim(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}' | '\u{1a}'))
}

fn is_blank(text: &str) -> bool {
    trim(text).is_empty() || trim(text).starts_with(['#', ';'])
}

fn is_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

enum Line<'a> {
    Blank,
    Section,
    Condition { holds: bool },
    Setting(String, &'a str),
}

fn parse(line: &str) -> Result<Line<'_>, String> {
    let line = trim(line);
    // `ucx_info -c` prints such a line, with no value, for each option that UCX has given up.
    if is_blank(line) || line.strip_suffix(" (deprecated)").is_some_and(is_name) {
        return Ok(Line::Blank);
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
    if let Some(holds) = conditions::holds(name, unquote(value).unwrap_or(value)) {
        return Ok(Line::Condition { holds });
    }
    if !is_name(name) {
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
