//! `ucx_info`: answers each question that the command line asks, as text or as one JSON object.

mod cli;
mod config;
mod copying;
mod devices;
mod doctor;
mod gpus;
mod host;
mod objects;
mod program;
mod section;
mod sysfs;
mod unused;

use std::process::ExitCode;

use serde_json::{Map, Value};
use ucs::Result;

use self::cli::Cli;
use self::section::Section;
use crate::console::{self, json, refuse, remark, say};
use crate::settings;

/// Runs the program.
pub fn main() -> ExitCode {
    let cli: Cli = match console::parse() {
        Ok(cli) => cli,
        Err(code) => return code,
    };
    if cli.peer {
        return doctor::serve().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let mut answers = Answers { json: cli.json.then(Map::new), count: 0 };
    let outcome = answer(&cli, &mut answers);
    if let Some(object) = answers.json.filter(|object| !object.is_empty()) {
        say!("{}", json(&object));
    }
    outcome.map_or_else(
        |error| {
            remark(format_args!("ucx_info: {error}"));
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// Prints text as it comes, or gathers JSON.
struct Answers {
    json: Option<Map<String, Value>>,
    count: usize,
}

impl Answers {
    fn add(&mut self, wanted: bool, key: &str, section: impl FnOnce() -> Result<Section>) -> Result<()> {
        if wanted {
            let section = section()?;
            match &mut self.json {
                Some(object) => _ = object.insert(key.to_owned(), section.json.into()),
                None => section.lines.iter().for_each(|line| say!("{line}")),
            }
            self.count += 1;
        }
        Ok(())
    }
}

fn answer(cli: &Cli, answers: &mut Answers) -> Result<()> {
    // A bad setting is in the way only of the answers that depend on it.
    let loaded = settings::load();
    let config = || loaded.as_ref().map_err(Clone::clone).inspect(|(_, report)| report.log()).map(|it| &it.0);
    let context = || objects::open(cli, config()?);

    answers.add(cli.version, "version", || Ok(program::version()))?;
    answers.add(cli.build, "build", || Ok(program::build()))?;
    answers.add(cli.types, "types", || Ok(program::types()))?;
    answers.add(cli.system, "system", || Ok(host::system()))?;
    answers.add(cli.topology, "topology", || Ok(host::topology()))?;
    answers.add(cli.copy_bandwidth, "memory_copy", || Ok(copying::bandwidth()))?;
    answers.add(cli.devices, "devices", || devices::list(config()?, cli))?;
    answers.add(cli.shows_config(), "config", || config::list(cli, config()?, &loaded.clone()?.1))?;
    answers.add(cli.unused, "unused", || {
        loaded.clone().map(|(config, report)| unused::list(&config, &report))
    })?;
    answers.add(cli.memory.is_some(), "memory", || {
        objects::region(&context()?, cli.memory.unwrap_or_default())
    })?;
    answers.add(cli.context, "context", || objects::context(context))?;
    answers.add(cli.worker, "worker", || objects::worker(&context()?))?;
    answers.add(cli.endpoint, "endpoint", || objects::endpoint(&context()?, cli))?;
    if cli.doctor {
        let (findings, is_well) = doctor::examine(&loaded);
        answers.add(true, "doctor", || Ok(findings))?;
        if !is_well {
            refuse!("the doctor has found failures");
        }
    }
    if answers.count == 0 {
        refuse!("nothing was asked for; try -d, -c or --doctor, or see --help");
    }
    Ok(())
}
