//! Starts the programs with none of the caller's settings, and collects what they print.

use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use rucx_test::netns::Namespace;
use serde_json::Value;

pub const INFO: &str = env!("CARGO_BIN_EXE_ucx_info");
pub const PERFTEST: &str = env!("CARGO_BIN_EXE_ucx_perftest");
/// Enough for a batch of tests in the emulated guest, on a busy machine.
const DEADLINE: Duration = Duration::from_secs(600);

/// A folder that is removed with this value.
pub struct Folder(PathBuf);

impl Folder {
    pub fn new() -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let name = format!("rucx-tools-{}-{}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        let folder = Self(env::temp_dir().join(name));
        fs::create_dir_all(&folder.0).unwrap();
        folder
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn with(self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        fs::write(self.0.join(name), contents).unwrap();
        self
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.0);
    }
}

pub struct Run(pub Command);

pub fn info(arguments: &str) -> Run {
    Run::new(INFO, arguments)
}

pub fn perftest(arguments: &str) -> Run {
    Run::new(PERFTEST, arguments)
}

impl Run {
    /// `arguments` are split as a shell would.
    pub fn new(program: &str, arguments: &str) -> Self {
        let mut command = Command::new(program);
        command
            .args(shlex::split(arguments).unwrap())
            .env_clear()
            .envs(env::vars().filter(|(name, _)| name == "PATH"));
        command
            .env("UCX_NET_DEVICES", "lo")
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        Self(command)
    }

    pub fn env(mut self, name: &str, value: impl AsRef<std::ffi::OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    pub fn within(mut self, folder: &Folder) -> Self {
        self.0.current_dir(folder.path());
        self
    }

    /// In `namespace`, where every device may be used.
    pub fn inside(mut self, namespace: &Namespace) -> Self {
        namespace.confine(self.0.env_remove("UCX_NET_DEVICES"));
        self
    }

    pub fn start(mut self) -> Running {
        Running(self.0.spawn().unwrap())
    }

    pub fn finish(self) -> Outcome {
        self.start().finish()
    }

    /// Its standard output. It has to succeed with nothing on standard error.
    #[track_caller]
    pub fn text(self) -> String {
        self.finish().text()
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.text()).unwrap()
    }

    /// It has to fail with one line that holds `part`.
    #[track_caller]
    pub fn fails_with(self, part: &str) {
        self.finish().fails_with(part);
    }
}

/// A process that is killed with this value.
pub struct Running(pub Child);

impl Running {
    /// The next line of its standard output.
    pub fn line(&mut self) -> String {
        let mut line = String::new();
        BufReader::with_capacity(1, self.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        line.trim_end().to_owned()
    }

    pub fn finish(mut self) -> Outcome {
        fn drain(pipe: Option<impl Read + Send + 'static>) -> thread::JoinHandle<String> {
            thread::spawn(|| pipe.map(|pipe| std::io::read_to_string(pipe).unwrap()).unwrap_or_default())
        }
        let (stdout, stderr) = (drain(self.0.stdout.take()), drain(self.0.stderr.take()));
        let start = Instant::now();
        let code = loop {
            match self.0.try_wait().unwrap() {
                Some(status) => break status.code(),
                None => thread::sleep(Duration::from_millis(2)),
            }
            assert!(start.elapsed() < DEADLINE, "the program does not end");
        };
        Outcome { code, stdout: stdout.join().unwrap(), stderr: stderr.join().unwrap() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn text(self) -> String {
        assert!(self.code == Some(0) && self.stderr.is_empty(), "{self:#?}");
        self.stdout
    }

    #[track_caller]
    pub fn fails_with(&self, part: &str) {
        let is_clear = self.stderr.lines().count() == 1 && self.stderr.contains(part);
        assert!(matches!(self.code, Some(1 | 2)) && is_clear, "expected one line with {part:?}: {self:#?}");
    }
}

/// The members of a list in JSON, of which there has to be at least one.
#[track_caller]
pub fn items(list: &Value) -> &[Value] {
    list.as_array().filter(|items| !items.is_empty()).unwrap_or_else(|| panic!("no items in {list}"))
}

/// The string under `key` in each member of a list.
#[track_caller]
pub fn column<'a>(list: &'a Value, key: &str) -> Vec<&'a str> {
    items(list).iter().map(|item| item[key].as_str().unwrap()).collect()
}

/// A namespace in which four bytes of every long TCP packet are overwritten.
pub fn corrupting_network() -> Namespace {
    let namespace = Namespace::new();
    namespace.exec("nft", "add table inet noise");
    namespace.exec("nft", "add chain inet noise out { type filter hook output priority 0 ; }");
    namespace.exec(
        "nft",
        "add rule inet noise out meta l4proto tcp meta length > 1000 @th,2000,32 set 0xdeadbeef",
    );
    namespace
}
