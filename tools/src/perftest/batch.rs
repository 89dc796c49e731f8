//! Batch files: on each line a name, and then test options.
//!
//! A file reads the same however an editor saved it. A line is understood in one way or refused with its number.

use std::path::Path;

use clap::CommandFactory;
use clap::error::{ContextKind, ErrorKind};
use ucs::Result;

use super::cli::TestArgs;
use crate::console::{invalid, one_line, refuse};

#[derive(Clone)]
pub struct Line {
    pub name: String,
    pub options: Vec<String>,
    /// The file and the line's number.
    pub place: String,
}

pub fn read(path: &Path) -> Result<Vec<Line>> {
    let file = path.display();
    let mut lines = Vec::new();
    for (number, text) in (1..).zip(ucs::text::read(path)?.lines()) {
        let place = format!("{file}:{number}");
        if let Some((name, options)) = parse(text).map_err(|error| error.context(&place))? {
            lines.push(Line { name, options, place });
        }
    }
    if lines.is_empty() {
        refuse!("{file} has no tests; a line is a name and then options, as in: small -t tag_lat -s 8");
    }
    Ok(lines)
}

/// The name and options of a line that is not blank or a comment.
fn parse(line: &str) -> Result<Option<(String, Vec<String>)>> {
    if line.contains('\0') {
        refuse!("this is not text; save the file as UTF-8");
    }
    let line: String = line.chars().filter_map(plain).collect();
    if line.trim_end().ends_with('\\') && !line.contains('#') {
        refuse!("the line ends in a backslash; keep a test on one line");
    }
    let words = shlex::split(&line).ok_or_else(|| invalid("a quote is not closed"))?;
    let Some((name, rest)) = words.split_first() else { return Ok(None) };
    if name.starts_with('-') {
        refuse!("a line starts with the test's name, and this one starts with {name}");
    } else if name.contains(char::REPLACEMENT_CHARACTER) {
        refuse!("the name {name} is not UTF-8; save the file as that");
    }
    let options = rejoin(rest);
    let mut command = TestArgs::command().disable_help_flag(true).no_binary_name(true);
    match command.try_get_matches_from_mut(&options) {
        Err(error) if !asks_for_what_is_lacking(&error) => Err(invalid(one_line(&error))),
        _ => Ok(Some((name.clone(), options))),
    }
}

/// Whether options were refused for a kind of memory, transport or hardware that may be there on another host, or in UCX.
fn asks_for_what_is_lacking(error: &clap::Error) -> bool {
    let context = |kind| error.get(kind).map(ToString::to_string).unwrap_or_default();
    matches!(error.kind(), ErrorKind::ValueValidation | ErrorKind::InvalidValue)
        && match (context(ContextKind::InvalidArg).split(' ').next(), context(ContextKind::InvalidValue)) {
            (Some("-T"), value) => value.contains(':'),
            (flag, value) => {
                !value.is_empty() && matches!(flag, Some("-m" | "-x" | "-a" | "-A" | "-K" | "--daemon-local"))
            }
        }
}

/// What a character stands for that word processors and web pages put in place of a plain one.
fn plain(character: char) -> Option<char> {
    match character {
        '\u{feff}' | '\u{200b}' | '\u{1a}' => None,
        '“' | '”' => Some('"'),
        '‘' | '’' => Some('\''),
        '–' | '−' => Some('-'),
        space if space.is_whitespace() => Some(' '),
        other => Some(other),
    }
}

/// Mends what spaces have parted: `-s = 8`, `-s 8 KB` and `-D iov, contig`.
fn rejoin(words: &[String]) -> Vec<String> {
    const UNITS: [&str; 10] = ["b", "k", "kb", "kib", "m", "mb", "mib", "g", "gb", "gib"];
    let mut joined: Vec<String> = Vec::new();
    for word in words {
        let is_unit = UNITS.iter().any(|unit| unit.eq_ignore_ascii_case(word));
        match joined.last_mut() {
            Some(last) if !word.starts_with('-') && last.ends_with(['=', ',']) => last.push_str(word),
            Some(last) if word.starts_with(['=', ',']) => last.push_str(word),
            Some(last) if is_unit && last.ends_with(|c: char| c.is_ascii_digit()) => last.push_str(word),
            _ => joined.push(word.clone()),
        }
    }
    joined
}
