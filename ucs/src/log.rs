//! Shows rucx's `tracing` events on standard error or in a file, for programs that have no subscriber of their own.
//!
//! One event is one `write`, so the lines of several threads or ranks never mix.

use std::any::Any;
use std::cell::Cell;
use std::collections::BTreeSet;
use std::fmt::{self, Write as _};
use std::fs::File;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::SystemTime;

use parking_lot::Mutex;
#[doc(hidden)]
pub use tracing;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber, span};

use crate::sys::output::{self, Output};

crate::choice! {
    /// How much to log. Each level includes those before it.
    #[derive(Default, PartialOrd, Ord)]
    #[doc(alias = "ucs_log_level_t")]
    pub enum Level {
        /// Nothing: rucx returns its failures and never aborts.
        Fatal = "fatal",
        /// Failures that no call can return.
        Error = "error",
        /// What the user should mend.
        #[default]
        Warn = "warn" | "warning" | "diag",
        /// Which devices and transports were chosen.
        Info = "info",
        /// Connections, fallbacks and their reasons.
        Debug = "debug",
        /// The same as `Debug`, under UCX's other names.
        Trace = "trace" | "req" | "data" | "async" | "func" | "poll",
    }
}

const FILTERS: [LevelFilter; 6] = [
    LevelFilter::OFF,
    LevelFilter::ERROR,
    LevelFilter::WARN,
    LevelFilter::INFO,
    LevelFilter::DEBUG,
    LevelFilter::TRACE,
];

static LEVEL: AtomicU8 = AtomicU8::new(Level::Warn as u8);

/// Prints rucx's events up to `level`, unless the program has a global subscriber
/// already. Calling it again changes the level.
///
/// It takes the one global subscriber's place, so it is for programs to call, not for Rust libraries.
pub fn init(level: Level) {
    LEVEL.store(level as u8, Ordering::Relaxed);
    if tracing::subscriber::set_global_default(Printer).is_err() {
        tracing::callsite::rebuild_interest_cache();
    }
}

/// Has the log go to `destination`, the value of `UCX_LOG_FILE`, rather than to standard error. An empty one changes
/// nothing, and nor does one that cannot be opened, which is logged.
pub fn redirect(destination: &str) {
    static CURRENT: Mutex<String> = Mutex::new(String::new());
    if destination.is_empty() || std::mem::replace(&mut *CURRENT.lock(), destination.into()) == destination {
        return;
    }
    let chosen = match destination {
        "stdout" => Ok(Output::Stdout),
        "stderr" => Ok(Output::Stderr),
        _ if crate::sys::image::is_privileged() => Err(std::io::Error::other("this program is set-user-id")),
        _ => {
            let path = expand(destination.strip_prefix("file:").unwrap_or(destination));
            File::options().append(true).create(true).open(path).map(Output::File)
        }
    };
    match chosen {
        Ok(chosen) => output::choose(chosen),
        Err(cause) => crate::warn!("UCX_LOG_FILE is ignored: cannot write to {destination:?}: {cause}"),
    }
}

/// Replaces `%h`, `%p` and the like in the name of a file.
#[doc(hidden)]
pub fn expand(template: &str) -> String {
    let mut parts = template.split('%');
    let mut path = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let value = match part.chars().next() {
            Some('h') => crate::sys::host::name(),
            Some('p') => std::process::id().to_string(),
            Some('i') => rustix::process::geteuid().as_raw().to_string(),
            Some('u') => crate::config::user_name(),
            Some('e') => {
                let program = std::env::current_exe().unwrap_or_default();
                program.file_name().unwrap_or_default().to_string_lossy().into_owned()
            }
            Some('c') => {
                let allowed = rustix::thread::sched_getaffinity(None).unwrap_or_default();
                let first = (0..rustix::thread::CpuSet::MAX_CPU).find(|&cpu| allowed.is_set(cpu));
                format!("{:02}", first.unwrap_or(0))
            }
            Some('t') => SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().to_string(),
            _ => {
                path.extend(["%", part]);
                continue;
            }
        };
        path.extend([&value, &part[1..]]);
    }
    path
}

/// Writes `text` as it is to where the log goes, in one piece.
#[doc(hidden)]
pub fn print(text: &str) {
    output::write(text);
}

/// Whether this process has not been asked about `message` before, for what is to be logged only once.
#[doc(hidden)]
pub fn is_new(message: &str) -> bool {
    static SEEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    SEEN.lock().insert(message.into())
}

#[doc(hidden)]
pub use tracing::{Level as EventLevel, Metadata};

static DIVERSION: OnceLock<fn(&Metadata<'_>, &str) -> bool> = OnceLock::new();

/// From now on, offers each event's text to `take`, and prints only those that it declines. The first call decides.
#[doc(hidden)]
pub fn divert(take: fn(&Metadata<'_>, &str) -> bool) {
    DIVERSION.get_or_init(|| take);
}

thread_local! {
    /// A subscriber's panic that has not been resumed. With no destructor, it can be used even while the thread exits.
    static PANIC: Cell<Option<ManuallyDrop<Box<dyn Any + Send>>>> = const { Cell::new(None) };
}

/// Runs `event`, and keeps a subscriber's panic for [`resume_panic`]. Events come from the middle of posts and polls,
/// which an unwind would leave half done, with the user's buffers still posted.
#[doc(hidden)]
#[inline(never)]
pub fn emit(event: impl FnOnce()) {
    if let Err(panic) = catch_unwind(AssertUnwindSafe(event))
        && let Some(earlier) = PANIC.replace(Some(ManuallyDrop::new(panic)))
    {
        crate::contain(|| drop(ManuallyDrop::into_inner(earlier)));
    }
}

/// Goes on with the last panic of a subscriber on this thread, if there was one. The caller can be unwound safely.
#[doc(hidden)]
pub fn resume_panic() {
    if !std::thread::panicking()
        && let Some(panic) = PANIC.take()
    {
        resume_unwind(ManuallyDrop::into_inner(panic));
    }
}

/// Emits an event, with no unwinding.
#[doc(hidden)]
#[macro_export]
macro_rules! event {
    ($level:ident, $($message:tt)+) => {
        $crate::log::emit(|| $crate::log::tracing::event!($crate::log::tracing::Level::$level, $($message)+))
    };
}

/// Logs a failure that no call can return.
#[doc(hidden)]
#[macro_export]
macro_rules! error { ($($message:tt)+) => { $crate::event!(ERROR, $($message)+) }; }

/// Logs what the user should mend.
#[doc(hidden)]
#[macro_export]
macro_rules! warn { ($($message:tt)+) => { $crate::event!(WARN, $($message)+) }; }

/// Logs a choice of devices or transports.
#[doc(hidden)]
#[macro_export]
macro_rules! info { ($($message:tt)+) => { $crate::event!(INFO, $($message)+) }; }

/// Logs a connection, or a fallback and its reason.
#[doc(hidden)]
#[macro_export]
macro_rules! debug { ($($message:tt)+) => { $crate::event!(DEBUG, $($message)+) }; }

/// Makes bytes from a peer safe to show: one line of at most 512 characters before escaping, with no
/// control characters.
#[doc(hidden)]
pub fn escape(text: impl AsRef<[u8]>) -> String {
    const LONGEST: usize = 512;
    let text = String::from_utf8_lossy(text.as_ref());
    let mut rest = text.chars();
    let mut shown = String::new();
    for c in rest.by_ref().take(LONGEST) {
        if matches!(c, '"' | '\'') { shown.push(c) } else { shown.extend(c.escape_debug()) }
    }
    if rest.next().is_some() {
        shown.push_str("...");
    }
    shown
}

struct Printer;

fn filter() -> LevelFilter {
    FILTERS[usize::from(LEVEL.load(Ordering::Relaxed))]
}

fn is_ours(target: &str) -> bool {
    matches!(target.split([':', '_']).next(), Some("ucs" | "uct" | "ucp" | "ucx" | "rucx"))
}

fn text(event: &Event<'_>) -> String {
    let (mut message, mut fields) = (String::new(), String::new());
    event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
        let _ = match field.name() {
            "message" => write!(message, "{value:?}"),
            name => write!(fields, " {name}={value:?}"),
        };
    });
    let mut text = String::new();
    for c in (message + &fields).lines().map(str::trim).collect::<Vec<_>>().join(" | ").chars() {
        if c.is_control() { text.extend(c.escape_debug()) } else { text.push(c) }
    }
    text
}

fn line(event: &Event<'_>) -> String {
    let text = text(event);
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    format!(
        "[{}.{:06}] [{}:{}] rucx {:<5} {}: {text}\n",
        now.as_secs(),
        now.subsec_micros(),
        crate::sys::host::name(),
        std::process::id(),
        event.metadata().level(),
        event.metadata().target(),
    )
}

impl Subscriber for Printer {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= filter() && is_ours(metadata.target())
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(filter())
    }

    fn event(&self, event: &Event<'_>) {
        if DIVERSION.get().is_some_and(|take| take(event.metadata(), &text(event))) {
            return;
        }
        output::write(&line(event));
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}
