//! Redis, as a yardstick: a private server, and a client that gives it its best chance.
//!
//! The client has binary keys, sends a command in one write, allocates nothing for a key, and polls as ours does.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use zerocopy::IntoBytes;

const PATIENCE: Duration = Duration::from_secs(30);

/// A `redis-server` on 127.0.0.1 that saves nothing. Dropping it kills it.
pub struct RedisServer {
    child: Child,
    address: SocketAddr,
}

impl RedisServer {
    pub fn start() -> io::Result<Self> {
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        let child = Command::new("redis-server")
            .args(["--bind", "127.0.0.1", "--port", &address.port().to_string(), "--save", ""])
            .args(["--dbfilename", &format!("ucx_ps-{}.rdb", std::process::id())])
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .spawn()
            .map_err(|error| {
                io::Error::other(format!("cannot start redis-server; is it installed? {error}"))
            })?;
        let mut server = Self { child, address };
        // Its own word that it has the port, so that nobody else's server is ever written to.
        let mut last = String::new();
        for line in server.child.stdout.iter_mut().flat_map(|log| BufReader::new(log).lines()) {
            last = line?;
            if last.contains("Ready to accept connections") {
                return Ok(server);
            }
        }
        Err(io::Error::other(format!("redis-server did not start: {last}")))
    }

    pub fn connect(&self) -> io::Result<RedisClient> {
        let stream = TcpStream::connect(self.address)?;
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        Ok(RedisClient { socket: BufReader::with_capacity(256 << 10, Polled(stream)), bytes: Vec::new() })
    }
}

impl Drop for RedisServer {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// A socket that is polled rather than slept on.
struct Polled(TcpStream);

impl Polled {
    fn retry(&self, mut attempt: impl FnMut(&TcpStream) -> io::Result<usize>) -> io::Result<usize> {
        let start = Instant::now();
        loop {
            match attempt(&self.0) {
                Err(error) if error.kind() == ErrorKind::WouldBlock && start.elapsed() < PATIENCE => {
                    thread::yield_now();
                }
                outcome => return outcome,
            }
        }
    }
}

impl Read for Polled {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.retry(|mut stream| stream.read(out))
    }
}

impl Write for Polled {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry(|mut stream| stream.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct RedisClient {
    socket: BufReader<Polled>,
    /// The command being built, or the part of a reply being checked.
    bytes: Vec<u8>,
}

impl RedisClient {
    pub fn mset(&mut self, keys: &[u64], rows: &[f32]) -> io::Result<()> {
        self.bytes.clear();
        write!(self.bytes, "*{}\r\n$4\r\nMSET\r\n", 1 + 2 * keys.len())?;
        for (key, row) in keys.iter().zip(rows.chunks(rows.len() / keys.len())) {
            self.push_key(*key);
            write!(self.bytes, "${}\r\n", size_of_val(row))?;
            self.bytes.extend_from_slice(row.as_bytes());
            self.bytes.extend_from_slice(b"\r\n");
        }
        self.socket.get_mut().write_all(&self.bytes)?;
        self.expect(b"+OK\r\n")
    }

    pub fn mget(&mut self, keys: &[u64], out: &mut [f32]) -> io::Result<()> {
        self.bytes.clear();
        write!(self.bytes, "*{}\r\n$4\r\nMGET\r\n", 1 + keys.len())?;
        keys.iter().for_each(|&key| self.push_key(key));
        self.socket.get_mut().write_all(&self.bytes)?;

        let row_len = size_of_val(out) / keys.len();
        let before_row = format!("\r\n${row_len}\r\n");
        self.expect(format!("*{}", keys.len()).as_bytes())?;
        for row in out.as_mut_bytes().chunks_exact_mut(row_len) {
            self.expect(before_row.as_bytes())?;
            self.socket.read_exact(row)?;
        }
        self.expect(b"\r\n")
    }

    fn push_key(&mut self, key: u64) {
        self.bytes.extend_from_slice(b"$8\r\n");
        self.bytes.extend_from_slice(&key.to_le_bytes());
        self.bytes.extend_from_slice(b"\r\n");
    }

    fn expect(&mut self, expected: &[u8]) -> io::Result<()> {
        self.bytes.resize(expected.len(), 0);
        self.socket.read_exact(&mut self.bytes)?;
        if self.bytes == expected {
            return Ok(());
        }
        Err(io::Error::other(format!(
            "Redis said {}, not {}",
            self.bytes.escape_ascii(),
            expected.escape_ascii()
        )))
    }
}
