//! What a seed's network is like, and which things its workers do.
//!
//! Each seed leaves out most kinds of fault. One fault excuses much, so a seed with all of them would check little.

use std::time::Duration;

use fastrand::Rng;
use uct::sim::{Faults, Profile};

use crate::rig::Shape;

/// The default, which connections to real listeners go by too.
pub const PEER_TIMEOUT: Duration = Duration::from_secs(30);
const LONGEST: usize = 20_000;
/// Messages from this length on are striped over rails.
const STRIPED: usize = 256 << 10;
/// No message is longer than this.
pub const LONGEST_STRIPED: usize = STRIPED + LONGEST;

#[derive(Clone, Copy, Debug)]
pub enum Action {
    Connect,
    ConnectSocket,
    Send,
    Receive,
    ReadStream,
    Access,
    Pages,
    Revoke,
    Fence,
    Flush,
    Cancel,
    Close,
    Leave,
    Destroy,
    Kill,
    Break,
    Stop,
    LongStop,
    Absence,
    LongAbsence,
    Progress,
    Audit,
}

/// Each action, its weight, and the chance that a seed has it.
const ACTIONS: [(Action, usize, f64); 20] = [
    (Action::Connect, 3, 0.8),
    (Action::ConnectSocket, 3, 0.25),
    (Action::Send, 28, 1.0),
    (Action::Receive, 18, 0.9),
    (Action::ReadStream, 6, 0.7),
    (Action::Access, 12, 0.7),
    (Action::Fence, 4, 0.5),
    (Action::Flush, 4, 0.6),
    (Action::Cancel, 4, 0.5),
    (Action::Close, 2, 0.6),
    (Action::Leave, 3, 0.6),
    (Action::Destroy, 1, 0.2),
    (Action::Kill, 1, 0.1),
    (Action::Break, 2, 0.25),
    (Action::Stop, 3, 0.3),
    (Action::LongStop, 1, 0.2),
    (Action::Absence, 4, 0.4),
    (Action::LongAbsence, 3, 0.4),
    (Action::Progress, 26, 1.0),
    (Action::Audit, 2, 0.6),
];

#[derive(Debug)]
pub struct Scenario {
    /// Each worker's devices. An endpoint's own lane starts on the first, and the others carry its rails.
    pub devices: Vec<(Profile, Faults)>,
    pub heals: bool,
    /// Whether closes may be forced, and workers leave as soon as their sends are complete.
    pub is_abrupt: bool,
    pub device_atomics: bool,
    pub has_batches: bool,
    actions: Vec<(Action, usize)>,
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

impl Scenario {
    pub fn new(random: &mut Rng, has_batches: bool) -> Self {
        let kinds = [
            Profile::stream,
            Profile::stream,
            Profile::verbs,
            Profile::verbs,
            Profile::shared,
            Profile::datagram,
            Profile::card,
            Profile::card,
        ];
        let (mut profile, rails) = (pick(random, &kinds)(), pick(random, &[1, 1, 1, 1, 2, 3]));
        profile.window = pick(random, &[2, 32]);
        profile.second.iter_mut().for_each(|second| second.window = pick(random, &[2, 32]));
        profile.transit *= pick(random, &[1, 1, 20]);
        profile.key_chunk = pick(random, &[4096, usize::MAX]);
        if rails > 1 {
            profile.caps.max_send = 16 << 10;
            profile.caps.max_zcopy =
                profile.caps.max_zcopy.max(profile.caps.max_send * usize::from(profile.caps.max_zcopy > 0));
            profile.key_chunk = profile.key_chunk.max(64 << 10);
        }

        let (heals, mut faults) = (random.usize(..4) == 0, Faults::default());
        faults.registration = pick(random, &[0.0, 0.3]);
        faults.rma_refusal = if profile.needs_registration { 0.0 } else { 0.2 };
        if random.usize(..8) == 0 {
            (faults.link_break, faults.kill) = (0.004, if heals { 0.0 } else { 0.0004 });
        }
        let mut devices = vec![(profile.clone(), faults)];
        faults.link_break = if heals { pick(random, &[0.0, 0.01]) } else { pick(random, &[0.0, 0.03, 0.15]) };
        for rail in 1..rails {
            let slowdown = pick(random, &[1.0, 3.0]);
            profile.caps.device = format!("rail{rail}");
            profile.caps.costs.zcopy_bandwidth /= slowdown;
            profile.caps.costs.copy_bandwidth /= slowdown;
            devices.push((profile.clone(), faults));
        }

        // The lane from a worker to its own device does not heal.
        let has_atomics = profile.caps.features.contains(uct::Features::ATOMIC);
        let device_atomics =
            has_atomics && devices.iter().all(|(_, it)| it.link_break == 0.0) && random.bool();
        let actions = ACTIONS.into_iter().filter(|&(.., chance)| random.f64() < chance);
        let mut actions = Vec::from_iter(actions.map(|(action, weight, _)| (action, weight)));
        if has_batches {
            actions.extend([(Action::Pages, 12), (Action::Revoke, 5)]);
        }
        Self { devices, heals, is_abrupt: random.bool(), device_atomics, has_batches, actions }
    }

    pub fn profile(&self) -> &Profile {
        &self.devices[0].0
    }

    /// Whether a stopped worker may be taken for dead.
    pub fn may_probe(&self) -> bool {
        self.profile().probes || self.profile().second.is_some()
    }

    /// Whether an endpoint's own lane may break at any moment. One that heals can move to any device, and one that a card
    /// refuses can start on any.
    pub fn breaks_unseen(&self) -> bool {
        let is_anywhere = self.heals || self.profile().second.is_some();
        self.devices.iter().take(if is_anywhere { usize::MAX } else { 1 }).any(|(_, it)| it.link_break > 0.0)
    }

    /// The settings of a new worker.
    pub fn settings(&self, random: &mut Rng) -> [(&'static str, &'static str); 10] {
        [
            ("RC_VERBS_MAX_NUM_EPS", pick(random, &["0", "0", "0", "2"])),
            ("RC_MAX_ON_DEMAND", pick(random, &["1", "1", "2", "64"])),
            ("RNDV_THRESH", pick(random, &["auto", "0", "3000", "inf"])),
            ("RNDV_SCHEME", pick(random, &["auto", "get", "put", "am"])),
            ("ZCOPY_THRESH", pick(random, &["auto", "100"])),
            ("UNEXPECTED_BUDGET", pick(random, &["0", "30000", "16m", "16m"])),
            ("MAX_UNEXPECTED_SIZE", pick(random, &["0", "20000", "1g"])),
            ("MAX_RNDV_RAILS", pick(random, &["2", "3"])),
            ("HEAL", if self.heals { "y" } else { "n" }),
            ("HEAL_TIMEOUT", "2s"),
        ]
    }

    pub fn next_action(&self, random: &mut Rng) -> Action {
        let mut draw = random.usize(..self.actions.iter().map(|(_, weight)| weight).sum::<usize>());
        let is_drawn =
            |&&(_, weight): &&(Action, usize)| draw.checked_sub(weight).map(|left| draw = left).is_none();
        self.actions.iter().find(is_drawn).expect("a draw within the weights").0
    }

    pub fn longest_message(&self) -> usize {
        if self.devices.len() > 1 { LONGEST_STRIPED } else { LONGEST }
    }

    pub fn message_len(&self, random: &mut Rng) -> usize {
        if self.devices.len() > 1 && random.usize(..3) == 0 {
            random.usize(STRIPED..=LONGEST_STRIPED)
        } else {
            short_len(random)
        }
    }
}

/// A length that takes one message, a few, or many, and one rail.
pub fn short_len(random: &mut Rng) -> usize {
    let most = pick(random, &[40, 3000, LONGEST]);
    random.usize(..=most)
}

/// The shape of `len` bytes. Those that could be striped are mostly contiguous, as they have to be for that.
pub fn shape(random: &mut Rng, len: usize) -> Shape {
    if len >= STRIPED && random.usize(..4) > 0 {
        return Shape::Contiguous;
    }
    pick(
        random,
        &[
            Shape::Contiguous,
            Shape::Contiguous,
            Shape::Contiguous,
            Shape::Contiguous,
            Shape::Scattered,
            Shape::Callbacks,
            Shape::Device,
        ],
    )
}
