//! `-c`: each option's value. In every form, the text can be saved as a `ucx.conf` that gives those values.

use ucp::Config;
use ucs::Result;
use ucs::config::{Entry, Origin, Report, Sources, Table};

use super::cli::Cli;
use super::section::Section;
use crate::console::refuse;

pub fn list(cli: &Cli, config: &Config, report: &Report) -> Result<Section> {
    let filter = cli.filter.as_deref().unwrap_or_default().to_uppercase();
    let mut entries = config.entries();
    entries.retain(|entry| format!("UCX_{}", entry.name).contains(&filter));
    if entries.is_empty() {
        refuse!("no option has {filter} in its name");
    }
    let files = Sources::files().into_iter().map(|path| {
        let (name, exists) = (path.display().to_string(), path.exists());
        let section = match cli.origin {
            true => {
                Section::default().comment(format_args!("{} {name}", if exists { "Found" } else { "No" }))
            }
            false => Section::default(),
        };
        section.value("path", name).value("exists", exists)
    });
    let options = entries.iter().map(|entry| option(cli, entry, &report.origin(entry)));
    let ignored =
        Vec::from_iter(report.findings().iter().filter(|it| it.is_ignored()).map(ToString::to_string));
    Ok(Section::default().list("files", files).list("options", options).value("ignored", ignored))
}

fn option(cli: &Cli, entry: &Entry, origin: &Origin) -> Section {
    let Entry { name, help, syntax, default, value, .. } = entry;
    let mut section = Section::default();
    if cli.full {
        section = Section::titled(help).comment(format_args!("syntax:  {syntax}"));
        section = section.comment(format_args!("default: {default}")).comment("");
    }
    let mark = if cli.comment_defaults && value == default { "# " } else { "" };
    let quote = if value.contains(['#', ';', '\'']) || value.is_empty() && cli.origin { "\"" } else { "" };
    let setting = format!("{mark}UCX_{name}={quote}{value}{quote}");
    section.lines.push(if cli.origin { format!("{setting:44} # {origin}") } else { setting });
    section.lines.extend(cli.full.then(String::new));
    section
        .value("name", format!("UCX_{name}"))
        .value("value", value.as_str())
        .value("default", default.as_str())
        .value("origin", origin.to_string())
        .value("syntax", syntax.as_str())
        .value("help", help.as_str())
}
