//! A shard's reports to the coordinator. A refusal can keep a shard from starting, but never ends one that holds data.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rucx_ps::rpc::{Caller, ConnectionOptions, Liveness};
use rucx_ps::{Code, Deployment, Error, Phase, Registration, Report, Result};

use crate::serve::Stop;

const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

pub struct Reporter<'a> {
    caller: Caller,
    coordinator: SocketAddr,
    deployment: &'a Deployment,
    options: ConnectionOptions,
    report: Report,
    registration: Option<Registration>,
    /// How the last report failed. Only a change is logged.
    failure: Option<Code>,
}

impl<'a> Reporter<'a> {
    pub fn new(
        caller: Caller,
        coordinator: SocketAddr,
        deployment: &'a Deployment,
        options: ConnectionOptions,
        report: Report,
    ) -> Self {
        Self { caller, coordinator, deployment, options, report, registration: None, failure: None }
    }

    /// Makes the first report. An absent coordinator is no failure, since clients can do without it.
    ///
    /// Unless the shard `holds_address`, one that has just died looks the same as one that is running, so this
    /// waits for as long as a dead one takes to turn stale.
    pub fn register(&mut self, holds_address: bool, liveness: Liveness, stop: &Stop) -> Result<()> {
        let start = Instant::now();
        loop {
            let is_last_try = start.elapsed() > liveness.stale_after;
            let Err(error) = self.send(holds_address) else { return Ok(()) };
            match error.code() {
                Code::Duplicate | Code::Replaced
                    if !is_last_try && !stop.comes_within(liveness.heartbeat()) => {}
                Code::Duplicate
                | Code::Replaced
                | Code::Deployment
                | Code::ShardMap
                | Code::Denied
                | Code::Malformed => {
                    return Err(error.context("the coordinator refuses it"));
                }
                _ => {
                    self.note(&error);
                    return Ok(());
                }
            }
        }
    }

    /// Reports `phase`, and returns how soon to do so again.
    pub fn report(&mut self, phase: Phase) -> Duration {
        self.report.phase = phase;
        let pause = self.send(false).inspect_err(|error| self.note(error));
        if pause.is_ok() && self.failure.take().is_some() {
            ucs::warn!("the coordinator at {} takes this shard's reports now", self.coordinator);
        }
        pause.unwrap_or(PAUSE_AFTER_FAILURE)
    }

    fn send(&mut self, takes_over: bool) -> Result<Duration> {
        let open = || Registration::open(&self.caller, self.coordinator, self.deployment, self.options);
        let mut registration = self.registration.take().map_or_else(open, Ok)?;
        let pause =
            if takes_over { registration.take_over(self.report) } else { registration.report(self.report) }?;
        self.registration = Some(registration);
        Ok(pause)
    }

    fn note(&mut self, error: &Error) {
        if self.failure.replace(error.code()) != Some(error.code()) {
            ucs::warn!(
                "serving on, and will keep trying the coordinator: {}",
                ucs::log::escape(error.to_string())
            );
        }
    }
}
