//! Gives each option the value of the setting that wins it.
//!
//! A value that UCX starts with is never an error, and none is changed or passed over without a finding.

use super::file::Setting;
use super::names::{self, Match, UcxOption};
use super::table::bad_value;
use super::{Entry, Finding, Origin, Problem, Report, Table};
use crate::Result;

/// A setting that names an option.
struct Claim<'a> {
    setting: &'a Setting,
    /// Its variable without `UCX_` and the program's prefix.
    name: &'a str,
    /// The higher wins.
    rank: (bool, usize, usize),
    is_exact: bool,
}

impl Claim<'_> {
    fn is_ucx_default(&self) -> bool {
        UcxOption::named(self.name).is_some_and(|option| !option.is_changed_by(&self.setting.text))
    }
}

/// Sets the options of `table`. A variable starts with one of `heads`, of which later ones win.
pub(super) fn all(table: &mut dyn Table, settings: &[Setting], heads: &[String]) -> Result<Report> {
    let entries = table.entries();
    let mut claims = Vec::from_iter(entries.iter().map(|_| Vec::new()));
    let mut report = Report::default();
    for setting in settings {
        let stripped = heads.iter().map(|head| setting.variable.strip_prefix(head)).enumerate();
        let names = Vec::from_iter(stripped.filter_map(|(head, name)| Some((head, name?))));
        let Some(&(_, shortest)) = names.last().filter(|(_, name)| *name != "CONFIG_DIR") else { continue };
        if let Some(problem) = &setting.void {
            report.findings.push(setting.finding(problem.clone()));
            continue;
        }
        let mut is_claimed = false;
        for (entry, claims) in entries.iter().zip(&mut claims) {
            let found =
                names.iter().find_map(|&(head, name)| Some((head, name, names::sets(name, entry.name)?)));
            let Some((head, name, Match { precedence, is_exact })) = found else { continue };
            let rank = (setting.origin == Origin::Environment, head, precedence);
            let claim = Claim { setting, name, rank, is_exact };
            // A file that UCX printed has a line for each of its transports, and the user has changed few of them.
            if is_exact || !claim.is_ucx_default() {
                claims.push(claim);
                is_claimed = true;
            }
        }
        if !is_claimed {
            report.findings.push(setting.finding(match UcxOption::named(shortest) {
                Some(option) if option.is_changed_by(&setting.text) => Problem::Unsupported,
                Some(_) => Problem::OnlyInUcx,
                None => Problem::Unknown { nearest: names::nearest(shortest, &entries) },
            }));
        }
    }

    let mut origins = Vec::new();
    for (entry, claims) in entries.iter().zip(claims) {
        origins.push(settle(table, entry, claims, &mut report.findings)?);
    }
    for (entry, origin) in table.entries().into_iter().zip(origins) {
        report.hides_unused |= entry.name == "WARN_UNUSED_ENV_VARS" && entry.value == "n";
        report.loaded.extend(origin.map(|origin| (entry.name, (origin, entry.value))));
    }
    Ok(report)
}

/// Sets one option from the best of `claims` that can be read, and says where that was made.
fn settle(
    table: &mut dyn Table,
    entry: &Entry,
    mut claims: Vec<Claim<'_>>,
    findings: &mut Vec<Finding>,
) -> Result<Option<Origin>> {
    claims.sort_by_key(|claim| claim.rank);
    while let Some(claim) = claims.pop() {
        let Setting { variable, text, origin, .. } = claim.setting;
        let mut note = |problem| findings.push(claim.setting.finding(problem));
        match read(table, entry, text) {
            Some(Reading::Nearest(value)) if !claim.is_ucx_default() => {
                note(Problem::NearestValue { text: text.clone(), value, syntax: entry.syntax.clone() });
            }
            Some(_) if claim.is_exact => {}
            Some(_) => note(Problem::NearestOption { option: entry.name }),
            None if names::takes_any_value(entry.name) => {
                note(Problem::BadValue { text: text.clone(), syntax: entry.syntax.clone() });
                continue;
            }
            None => {
                let error = bad_value(variable, text, &entry.syntax);
                return Err(if *origin == Origin::Environment { error } else { error.context(origin) });
            }
        }
        // In UCX, each of these would have counted for a transport of its own.
        let rivals = claims.iter().map(|other| (other.is_exact, other.setting));
        for (_, other) in
            rivals.filter(|(is_exact, other)| !is_exact && other.variable != *variable && other.text != *text)
        {
            findings.push(other.finding(Problem::Outranked { by: variable.clone() }));
        }
        return Ok(Some(origin.clone()));
    }
    Ok(None)
}

enum Reading {
    Exact,
    /// This value was taken instead.
    Nearest(String),
}

/// Sets an option to `text`. If UCX has the option too, the nearest value will do.
fn read(table: &mut dyn Table, entry: &Entry, text: &str) -> Option<Reading> {
    if table.assign(entry.name, text).is_ok() {
        return Some(Reading::Exact);
    }
    UcxOption::named(entry.name)?;
    if text.trim().eq_ignore_ascii_case("auto") {
        return table.assign(entry.name, &entry.default).ok().map(|_| Reading::Exact);
    }
    let value = table.nearest(entry.name, text.trim())?;
    table.assign(entry.name, &value).ok().map(|_| Reading::Nearest(value))
}
