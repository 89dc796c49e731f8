//! `-p`, `-w`, `-e` and `-m`: makes a real context, worker, endpoint or region, and describes it.

use std::time::Instant;

use ucp::{Config, Context, EndpointInfo, Features, Listener, MapOptions, ProtocolRange, Transport, Worker};
use ucs::Result;
use ucs::config::{Size, Table};

use super::cli::{Cli, Kind, Place};
use super::section::Section;
use super::sysfs;
use crate::console::refuse;
use crate::settings::patience;

/// A context with those of the configured transports that `-D` allows.
pub fn open(cli: &Cli, config: &Config) -> Result<Context> {
    let (mut config, tls) = (config.clone(), &config.transports.tls);
    if cli.kind != Kind::All {
        let kind = |transport| match transport {
            Transport::Loopback => Kind::Loopback,
            Transport::Shm => Kind::Shm,
            _ => Kind::Net,
        };
        let allowed = Transport::REAL.iter().filter(|&&it| kind(it) == cli.kind && tls.allows(it));
        let name =
            |&it: &Transport| if it == Transport::Shm && !tls.allows_cma() { "posix" } else { it.name() };
        let names = Vec::from_iter(allowed.map(name));
        if names.is_empty() {
            refuse!("UCX_TLS allows no transport of the kind that -D asks for");
        }
        config.set("TLS", &names.join(","))?;
    }
    let builder = Context::builder().config(config).expected_endpoints(cli.endpoints);
    builder.features(cli.features.unwrap_or_default()).build()
}

/// What `make` makes, and a section with the time and the descriptors that it took.
fn made<T>(title: &str, make: impl FnOnce() -> Result<T>) -> Result<(T, Section)> {
    let descriptors = || sysfs::names("/proc/self/fd").len();
    let (before, start) = (descriptors(), Instant::now());
    let object = make()?;
    let time = start.elapsed().as_secs_f64() * 1e3;
    let section = Section::titled(title)
        .shown("create_time_ms", time, "create time", format_args!("{time:.3} ms"))
        .fact("file_descriptors", "file descriptors", descriptors().saturating_sub(before));
    Ok((object, section))
}

fn resource(label: &str, transport: Transport, device: &str) -> Section {
    let section = Section::default().value("device", device);
    section.shown("transport", transport.name(), label, format_args!("{transport}/{device}"))
}

pub fn context(open: impl FnOnce() -> Result<Context>) -> Result<Section> {
    let (context, section) = made("UCP context", open)?;
    let (domains, wakeup) = (context.domains(), context.features().contains(Features::WAKEUP));
    let resources = context.resources().into_iter().enumerate().map(|(index, (domain, it))| {
        resource(&format!("resource {index}"), it.transport, &it.device)
            .value("domain", domains[domain].0.as_str())
    });
    Ok(section
        .shown("wakeup", wakeup, "wakeup", if wakeup { "yes" } else { "no" })
        .list("resources", resources))
}

pub fn worker(context: &Context) -> Result<Section> {
    let (worker, section) = made("UCP worker", || Worker::new(context))?;
    let len = worker.address()?.as_ref().len();
    let interfaces = worker
        .transport_counters()
        .into_iter()
        .map(|(it, _)| resource("interface", it.transport, &it.device));
    Ok(section
        .shown("address_bytes", len, "address", format_args!("{len} bytes"))
        .list("interfaces", interfaces))
}

pub fn region(context: &Context, (len, memory_type): (usize, ucp::MemoryType)) -> Result<Section> {
    let options = MapOptions::new().memory_type(memory_type);
    let options = if memory_type == ucp::MemoryType::Host { options } else { options.gpu(0) };
    let (region, section) = made("UCP memory allocation", || context.allocate(len, options))?;
    let key = region.pack_key()?.len();
    let registered = context.domains().into_iter().filter(|(_, counters)| counters.registrations > 0);
    let registered = Vec::from_iter(registered.map(|(name, _)| name));
    let names = if registered.is_empty() { "no device needs it".to_owned() } else { registered.join(", ") };
    let rights = Vec::from_iter(region.access().iter_names().map(|(name, _)| name.to_lowercase()));
    Ok(section
        .shown("bytes", region.len(), "allocated", Size(region.len()))
        .fact("memory_type", "memory type", region.memory_type().name())
        .fact("address", "address", format!("{:#x}", region.span().address()))
        .shown("rights", rights.clone(), "rights", rights.join(", "))
        .shown("registered_on", registered, "registered on", names)
        .shown("key_bytes", key, "remote key", format_args!("{key} bytes")))
}

pub fn endpoint(context: &Context, cli: &Cli) -> Result<Section> {
    let EndpointInfo { route, latency, bandwidth, protocols, .. } = connect(context, cli)?;
    let bandwidth = bandwidth * 1e9 / f64::from(1 << 20);
    let lanes = route.into_iter().enumerate().map(|(index, (transport, device))| {
        resource(&format!("lane[{index}]"), transport, &device)
            .shown("latency_ns", latency, "latency", format_args!("{latency:.0} ns, estimated"))
            .shown("bandwidth_mib_s", bandwidth, "bandwidth", format_args!("{bandwidth:.0} MiB/s, estimated"))
    });
    let ranges = protocols.into_iter().map(|ProtocolRange { sizes, protocol, reason, .. }| {
        let (min, max) = (*sizes.start(), Some(*sizes.end()).filter(|&max| max != usize::MAX));
        let label = format!("{min}..{}", max.map_or("inf".to_owned(), |max| max.to_string()));
        Section::default()
            .shown("protocol", protocol.to_string(), &label, format_args!("{protocol:15}  {reason}"))
            .value("min_bytes", min)
            .value("max_bytes", max)
            .value("reason", reason)
    });
    let section = Section::titled("UCP endpoint").list("lanes", lanes);
    Ok(section.comment("\nTagged messages, by size in bytes:").list("protocols", ranges))
}

/// The state of an endpoint to a worker that stands for the peer of `-P`.
fn connect(context: &Context, cli: &Cli) -> Result<EndpointInfo> {
    let (ours, other) = (Worker::new(context)?, Worker::new(context)?);
    let listener = cli.listener.map(|ip| other.listen((ip, 0).into())).transpose()?;
    let endpoint = match (&listener, cli.place) {
        (Some(listener), _) => ours.connect_socket(listener.local_address())?,
        (None, Place::Itself) => ours.connect(ours.address()?)?,
        (None, Place::Intra) => ours.connect(other.address()?)?,
        (None, Place::Inter) => ours.connect(other.network_address()?)?,
    };
    let mut accepted = Vec::new();
    let (start, patience) = (Instant::now(), patience(context.config()));
    while start.elapsed() < patience {
        match endpoint.info() {
            Some(EndpointInfo { error: Some(error), .. }) => return Err(error),
            Some(info) if info.route.is_some() => return Ok(info),
            _ => std::thread::yield_now(),
        }
        _ = (ours.progress(), other.progress());
        if let Some(request) = listener.as_ref().and_then(Listener::try_next) {
            accepted.push(request.accept(&other)?);
        }
    }
    refuse!("the endpoint has not connected after {patience:?}")
}
