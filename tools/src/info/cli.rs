//! The command line: UCX's flags with their meanings, and long options for what UCX lacks.

use std::net::IpAddr;

use clap::{Parser, ValueEnum};
use ucp::options::Tls;
use ucp::{Features, Transport};
use ucs::config::Value;

use super::devices::{Only, SHM_NAMES};
use crate::values::{bytes, memory_type, transport_named};

const EXAMPLES: &str = "\
Examples:
  ucx_info --doctor          does it work here, and what should be changed?
  ucx_info -d --missing      which transports are there, and why not the others?
  ucx_info -e -P intra       which transport and protocols reach a process on this host?
  ucx_info -f -F RNDV        what do these variables mean?
  ucx_info -c --origin       who set this value?
  ucx_info --unused          which settings have no effect here?";

const CONFIGURATION: &str = "Configuration";
const OBJECTS: &str = "Contexts, workers and endpoints";

/// Shows what rucx finds on this host and how it is configured, and checks that it works.
#[derive(Parser)]
#[command(name = "ucx_info", args_override_self = true, arg_required_else_help = true, after_help = EXAMPLES)]
pub struct Cli {
    /// Check the host, send a message over each transport, and say how to mend what is wrong
    #[arg(long)]
    pub doctor: bool,
    /// Show the version
    #[arg(short = 'v', long)]
    pub version: bool,
    /// Show the devices and transports
    #[arg(short = 'd')]
    pub devices: bool,
    /// With -d, show only this transport
    #[arg(short = 't', value_parser = shown_transport, requires = "devices")]
    pub transport: Option<Only>,
    /// With -d, say why each other transport is missing. On a terminal, that is always said
    #[arg(long, requires = "devices")]
    pub missing: bool,
    /// Show how this program was built
    #[arg(short = 'b')]
    pub build: bool,
    /// Show the sizes of the library's types
    #[arg(short = 'y')]
    pub types: bool,
    /// Show the processor, memory and kernel
    #[arg(short = 's')]
    pub system: bool,
    /// Show the NUMA nodes, and the one that each device is on
    #[arg(short = 'T')]
    pub topology: bool,
    /// Measure how fast one core copies memory
    #[arg(short = 'M')]
    pub copy_bandwidth: bool,
    /// Print one JSON object instead of text
    #[arg(long)]
    pub json: bool,

    /// Show each option's value, in the form of ucx.conf
    #[arg(short = 'c', help_heading = CONFIGURATION)]
    config: bool,
    /// Comment out the values that are defaults
    #[arg(short = 'C', help_heading = CONFIGURATION)]
    pub comment_defaults: bool,
    /// Show only the options with TEXT in their names
    #[arg(short = 'F', value_name = "TEXT", help_heading = CONFIGURATION)]
    pub filter: Option<String>,
    /// Show what each option means and takes
    #[arg(short = 'f', help_heading = CONFIGURATION)]
    pub full: bool,
    /// Show where each value came from
    #[arg(long, help_heading = CONFIGURATION)]
    pub origin: bool,
    /// List the settings that have no effect on this host, and why
    #[arg(long, help_heading = CONFIGURATION)]
    pub unused: bool,
    /// The same as -c, since no option is hidden
    #[arg(short = 'a', help_heading = CONFIGURATION)]
    all: bool,

    /// Show a context
    #[arg(short = 'p', help_heading = OBJECTS)]
    pub context: bool,
    /// Show a worker
    #[arg(short = 'w', help_heading = OBJECTS)]
    pub worker: bool,
    /// Show an endpoint: its lane, and the protocol for each size with the reason
    #[arg(short = 'e', help_heading = OBJECTS)]
    pub endpoint: bool,
    /// Allocate a region, and show it
    #[arg(short = 'm', value_name = "SIZE[,host]", value_parser = allocation, help_heading = OBJECTS)]
    pub memory: Option<(usize, ucp::MemoryType)>,
    /// The context's features: w for wakeup. It always has a, r, t, s, m and e
    #[arg(short = 'u', value_name = "LETTERS", value_parser = features, help_heading = OBJECTS)]
    pub features: Option<Features>,
    /// How many endpoints the context expects
    #[arg(short = 'n', value_name = "COUNT", default_value_t = 1, help_heading = OBJECTS)]
    pub endpoints: usize,
    /// How many of them are on this host, which changes no choice
    #[arg(short = 'N', value_name = "COUNT", help_heading = OBJECTS)]
    endpoints_here: Option<usize>,
    /// The kind of device that the context may use
    #[arg(short = 'D', value_name = "KIND", default_value = "all", ignore_case = true, help_heading = OBJECTS)]
    pub kind: Kind,
    /// Where the endpoint's peer is
    #[arg(short = 'P', value_name = "PLACE", default_value = "self", ignore_case = true, help_heading = OBJECTS)]
    pub place: Place,
    /// Connect the endpoint through a listener on this address of ours
    #[arg(short = 'A', value_name = "ADDRESS", help_heading = OBJECTS)]
    pub listener: Option<IpAddr>,
    /// Says that the address of -A is IPv6, which is seen without it too
    #[arg(short = '6', help_heading = OBJECTS)]
    ipv6: bool,

    /// Serve the doctor that started this process.
    #[arg(long, hide = true)]
    pub peer: bool,
}

impl Cli {
    /// Each flag that shapes the list of options also asks for it.
    pub fn shows_config(&self) -> bool {
        self.config || self.comment_defaults || self.filter.is_some() || self.full || self.origin || self.all
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Kind {
    All,
    Shm,
    Net,
    #[value(name = "self")]
    Loopback,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Place {
    /// The worker itself
    #[value(name = "self")]
    Itself,
    /// On this host
    Intra,
    /// On another host like this one
    Inter,
}

fn shown_transport(name: &str) -> Result<Only, String> {
    if SHM_NAMES.contains(&name) {
        Ok(Only(Some(Transport::Shm)))
    } else if Tls::parse(name).is_some_and(|tls| tls.complaint().is_some()) {
        Ok(Only(None))
    } else {
        transport_named(name).map(Some).map(Only)
    }
}

fn allocation(text: &str) -> Result<(usize, ucp::MemoryType), String> {
    let (size, kind) = text.split_once(',').unwrap_or((text, "host"));
    Ok((bytes(size)?, memory_type(kind)?))
}

fn features(letters: &str) -> Result<Features, String> {
    letters.chars().try_fold(Features::empty(), |features, letter| match letter.to_ascii_lowercase() {
        'a' | 'r' | 't' | 's' | 'm' | 'e' => Ok(features),
        'w' => Ok(features | Features::WAKEUP),
        'x' => Err("rucx has no exported memory handles".into()),
        'd' => Err("rucx has no operations from accelerators".into()),
        _ => Err("it takes the letters a, r, t, s, m, w and e".into()),
    })
}
