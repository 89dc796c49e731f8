//! `ucx_perftest`: as a client it runs a plan of measurements, and as a server whatever its client sends.

mod batch;
mod capacity;
mod catalog;
mod cli;
mod measure;
mod plan;
mod report;
mod socket;
mod spec;

use std::process::ExitCode;

use serde::{Deserialize, Serialize};
use ucs::{Error, Result, Status};

use self::capacity::Share;
use self::cli::Cli;
use self::measure::{Bench, Side};
use self::plan::Plan;
use self::report::Reporter;
use self::spec::Spec;
use crate::console::{self, refuse, remark, say};
use crate::control::Control;
use crate::peer::{self, Peer};
use crate::settings;

const NONE_CAN_RUN: &str = "none of the batch's tests can run here";

/// What a client sends for each measurement.
#[derive(Serialize, Deserialize)]
struct Order {
    #[serde(flatten)]
    spec: Spec,
    /// Whether both sides go on if it cannot run.
    is_in_batch: bool,
}

/// Runs the program.
pub fn main() -> ExitCode {
    let cli: Cli = match console::parse() {
        Ok(cli) => cli,
        Err(code) => return code,
    };
    let outcome =
        if cli.server.is_some() || cli.local && !cli.peer || cli.loopback { lead(&cli) } else { serve(&cli) };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(_) if cli.output.quiet || cli.peer => ExitCode::FAILURE,
        Err(error) => {
            remark(format_args!("ucx_perftest: {error}"));
            ExitCode::FAILURE
        }
    }
}

fn bench(cli: &Cli) -> Result<Bench> {
    let (mut config, report) = settings::load()?;
    if !cli.peer {
        report.log();
    }
    if cli.local || cli.loopback {
        settings::stay_on_host(&mut config)?;
    }
    let share = match cli {
        Cli { loopback: true, .. } | Cli { server: Some(_), .. } | Cli { peer: true, .. } => Share::Whole,
        Cli { local: true, .. } => Share::WithPeer,
        _ => Share::Spare { threads: cli.test.threads },
    };
    Bench::new(config, cli.cpus.clone(), share)
}

fn lead(cli: &Cli) -> Result<()> {
    let Plan { steps, skipped } = plan::of(cli)?;
    skipped.iter().for_each(|(name, why)| skip(cli, name, why));
    if steps.is_empty() {
        refuse!("{NONE_CAN_RUN}");
    }
    let mut reporter = Reporter::new(cli, &steps)?;
    if let Some(step) = steps.iter().find(|step| step.spec.ignores_transport() && !cli.output.quiet) {
        let test = step.spec.test.name;
        remark(format_args!(
            "ucx_perftest: {test} ignores -x and -d; set UCX_TLS and UCX_NET_DEVICES instead"
        ));
    }
    let bench = bench(cli)?;
    let (peer, mut control) = if let Some(server) = &cli.server {
        (None, Some(socket::connect(server, cli)?))
    } else if cli.local {
        let (peer, control) = Peer::start(&peer_arguments(cli))?;
        (Some(peer), Some(control))
    } else {
        (None, None)
    };

    let mut has_run = false;
    let outcome = steps.iter().try_for_each(|step| {
        reporter.begin(step);
        let order = Order { spec: step.spec.clone(), is_in_batch: !step.names.is_empty() };
        let side = match &mut control {
            Some(control) => control.outgoing.send(&Some(&order)).map(|()| Side::Client(control))?,
            None => Side::Both,
        };
        let measured = bench.run(&step.spec, side, &mut |thread, reading| reporter.interim(thread, reading));
        let name = format!("{} at {} bytes", step.name(), step.spec.size());
        match measured {
            Ok(measured) => {
                reporter.end(step, &measured.expect("the side that starts operations measures them"));
                has_run = true;
            }
            Err(why) if why.status() == Status::Unsupported && order.is_in_batch => skip(cli, &name, &why),
            Err(error) => return Err(if steps.len() == 1 { error } else { error.context(name) }),
        }
        Ok(())
    });
    let outcome = outcome.and_then(|()| if has_run { Ok(()) } else { refuse!("{NONE_CAN_RUN}") });
    if let (Ok(()), Some(control)) = (&outcome, &mut control)
        && control.outgoing.send(&None::<Order>).is_ok()
        && let Some(peer) = peer
    {
        peer.wait();
    }
    // What was measured before a failure is still reported.
    outcome.and(reporter.finish())
}

fn skip(cli: &Cli, name: &str, why: &Error) {
    if !cli.output.quiet && !cli.peer {
        remark(format_args!("ucx_perftest: skipping {}: {why}", ucs::log::escape(name)));
    }
}

/// The peer's threads take the CPUs that follow those of ours.
fn peer_arguments(cli: &Cli) -> Vec<String> {
    let mut arguments = vec!["--local".to_owned()];
    if !cli.cpus.is_empty() {
        let cpus = cli.cpus.iter().cycle().skip(cli.test.threads % cli.cpus.len()).take(cli.cpus.len());
        arguments.push(format!("-c{}", Vec::from_iter(cpus.map(usize::to_string)).join(",")));
    }
    arguments
}

fn serve(cli: &Cli) -> Result<()> {
    let bench = bench(cli)?;
    let mut control: Control = if cli.peer { peer::parent()? } else { socket::accept(cli)? };
    while let Some(Order { mut spec, is_in_batch }) = control.incoming.receive()? {
        spec.device = cli.test.device.clone().or(spec.device);
        say!("{}", report::description(&spec));
        match bench.run(&spec, Side::Server(&mut control), &mut |_, _| {}) {
            Err(why) if is_in_batch && why.status() == Status::Unsupported => skip(cli, "that test", &why),
            outcome => _ = outcome?,
        }
    }
    Ok(())
}
