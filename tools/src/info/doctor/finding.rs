//! What one check found. Whatever is not plainly well comes with a remedy.

use std::fmt::Display;

use crate::info::section::Section;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Level {
    Ok,
    /// Worth knowing, and nothing is wrong.
    Info,
    /// Messages flow, but more slowly than they could, or not as the user meant.
    Warning,
    /// Messages do not flow.
    Failure,
}

pub struct Finding {
    check: String,
    pub level: Level,
    summary: String,
    remedy: Option<String>,
}

impl Finding {
    pub fn new(check: impl Into<String>, level: Level, summary: impl Display) -> Self {
        Self { check: check.into(), level, summary: summary.to_string(), remedy: None }
    }

    pub fn remedy(self, remedy: impl Display) -> Self {
        Self { remedy: Some(remedy.to_string()), ..self }
    }

    pub fn section(&self) -> Section {
        let level = match self.level {
            Level::Ok => "ok",
            Level::Info => "info",
            Level::Warning => "warning",
            Level::Failure => "failure",
        };
        let remedy = self.remedy.as_ref().map(|remedy| format!("remedy: {remedy}"));
        let mut section = Section::default();
        for (number, text) in self.summary.lines().chain(remedy.as_deref()).enumerate() {
            let (level, check) = if number == 0 { (level, self.check.as_str()) } else { ("", "") };
            section.lines.push(format!("{level:8} {check:20} {text}"));
        }
        section
            .value("check", self.check.as_str())
            .value("level", level)
            .value("summary", self.summary.as_str())
            .value("remedy", self.remedy.as_deref())
    }
}
