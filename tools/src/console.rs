//! What a program says, and how it ends.
//!
//! Writing never panics, and a reader that has left ends the program without a word.

use std::fmt;
use std::io::{self, Write};
use std::process::{self, ExitCode};

use ucs::{Error, Status};

/// Prints a line on standard output.
macro_rules! say {
    ($($format:tt)*) => { $crate::console::write_line(format_args!($($format)*)) };
}

/// Returns an error that reads as the formatted text.
macro_rules! refuse {
    ($($format:tt)*) => { return Err($crate::console::invalid(format!($($format)*))) };
}

pub(crate) use {refuse, say};

pub fn write_line(line: fmt::Arguments<'_>) {
    match writeln!(io::stdout(), "{line}") {
        Ok(()) => {}
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => process::exit(0),
        Err(cause) => {
            remark(format_args!("cannot write to standard output: {cause}"));
            process::exit(1);
        }
    }
}

/// Prints a line on standard error, if anybody reads it.
pub fn remark(line: impl fmt::Display) {
    _ = writeln!(io::stderr(), "{line}");
}

pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(Status::InvalidParam, message)
}

/// Parses this process's command line. For `--help` or a mistake, it prints that and gives the exit code.
pub fn parse<Arguments: clap::Parser>() -> Result<Arguments, ExitCode> {
    Arguments::try_parse().map_err(|error| {
        if error.kind() == clap::error::ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
            remark(error.to_string().trim_end());
            ExitCode::from(2)
        } else if error.use_stderr() {
            remark(format_args!("{}: {}; see --help", Arguments::command().get_name(), one_line(&error)));
            ExitCode::from(2)
        } else {
            say!("{}", error.to_string().trim_end());
            ExitCode::SUCCESS
        }
    })
}

/// What is wrong with a command line, without the usage that follows it.
pub fn one_line(error: &clap::Error) -> String {
    let text = error.to_string();
    let lines: Vec<_> = text.lines().map(str::trim).take_while(|line| !line.is_empty()).collect();
    lines.join(" ").trim_start_matches("error: ").to_owned()
}

/// `value` as indented JSON.
pub fn json(value: &impl serde::Serialize) -> String {
    serde_json::to_string_pretty(value).expect("our types have only strings as keys")
}
