//! The secret that a deployment's members share, and how each side shows that it has it.
//!
//! Only HMACs of it cross the wire. A client's connection request bears a ticket, without which the server does not
//! accept it, so a stranger never reaches a worker. A ticket could be replayed, so each side then answers a nonce of
//! the other's, the server first.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::{env, fmt};

use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};

use crate::error::ensure;
use crate::{Code, Error, Result};

const SHORTEST: usize = 16;
const LONGEST_FILE: usize = 64 << 10;

pub(super) type Nonce = [u8; 32];
pub(super) type Proof = [u8; 32];

/// The nonces of one join.
#[derive(Clone, Copy)]
pub(super) struct Nonces {
    pub client: Nonce,
    pub server: Nonce,
}

/// What a proof is for. One that was made for one purpose serves no other.
pub(super) enum Purpose<'a> {
    Ticket,
    Server(&'a Nonces),
    /// With the bytes of the join.
    Client(&'a Nonces, &'a [u8]),
}

/// A secret that servers and their clients share.
#[derive(Clone, Copy)]
pub struct Secret([u8; 32]);

impl Secret {
    /// The variable that names the secret's file, for a server or connection whose options have no secret.
    pub const VARIABLE: &str = "RUCX_PS_SECRET_FILE";

    /// The secret in `text`. A byte-order mark, and white space at either end, are no part of it.
    ///
    /// # Errors
    /// `Invalid` if it has fewer than 16 bytes.
    pub fn new(text: impl AsRef<[u8]>) -> Result<Self> {
        let text = text.as_ref();
        let decoded = from_utf16(text);
        let text = decoded.as_ref().map_or(text, String::as_bytes);
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).trim_ascii();
        ensure!(
            text.len() >= SHORTEST,
            Invalid,
            "a secret needs at least {SHORTEST} bytes; make one with `head -c 32 /dev/urandom | base64`"
        );
        Ok(Self(Sha256::digest(text).into()))
    }

    /// The secret in a file, as [`new`](Self::new) reads it.
    ///
    /// # Errors
    /// If the file cannot be read, or is too short or too long.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let read = || {
            let (file, mut text) = (File::open(path)?, Vec::new());
            (&file).take(LONGEST_FILE as u64 + 1).read_to_end(&mut text)?;
            ensure!(text.len() <= LONGEST_FILE, Invalid, "it has more than {LONGEST_FILE} bytes");
            if file.metadata()?.permissions().mode() & 0o004 != 0 {
                static WARNING: std::sync::Once = std::sync::Once::new();
                WARNING
                    .call_once(|| ucs::warn!("every user may read the secret in {path:?}: `chmod o-r` it"));
            }
            Self::new(text)
        };
        // The path is left out, since a user may have put the secret itself in its place.
        read()
            .map_err(|error: Error| Error::new(Code::Invalid, format!("cannot use the secret file: {error}")))
    }

    /// The secret in the file that [`VARIABLE`](Self::VARIABLE) names, if that is set.
    ///
    /// # Errors
    /// As for [`from_file`](Self::from_file).
    pub fn from_env() -> Result<Option<Self>> {
        let path = env::var_os(Self::VARIABLE).filter(|path| !path.is_empty());
        path.map(Self::from_file).transpose().map_err(|error| error.context(Self::VARIABLE))
    }

    pub(super) fn or_from_env(secret: Option<Self>) -> Result<Option<Self>> {
        secret.map_or_else(Self::from_env, |secret| Ok(Some(secret)))
    }

    pub(super) fn ticket(&self) -> u64 {
        u64::from_le_bytes(
            *self.prove(Purpose::Ticket).first_chunk().expect("a proof is longer than a ticket"),
        )
    }

    pub(super) fn accepts_ticket(&self, ticket: u64) -> bool {
        self.mac(Purpose::Ticket).verify_truncated_left(&ticket.to_le_bytes()).is_ok()
    }

    pub(super) fn prove(&self, purpose: Purpose<'_>) -> Proof {
        self.mac(purpose).finalize().into_bytes().into()
    }

    pub(super) fn accepts(&self, purpose: Purpose<'_>, proof: &[u8]) -> bool {
        self.mac(purpose).verify_slice(proof).is_ok()
    }

    fn mac(&self, purpose: Purpose<'_>) -> Hmac<Sha256> {
        let parts: &[&[u8]] = match purpose {
            Purpose::Ticket => &[b"ticket"],
            Purpose::Server(nonces) => &[b"server", &nonces.client, &nonces.server],
            Purpose::Client(nonces, join) => &[b"client", &nonces.client, &nonces.server, join],
        };
        let mac = Hmac::new_from_slice(&self.0).expect("HMAC takes a key of any length");
        parts.iter().fold(mac, Mac::chain_update)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// The text of `bytes`, if they are UTF-16 with a byte-order mark, as Windows PowerShell writes files.
fn from_utf16(bytes: &[u8]) -> Option<String> {
    let (units, []) = bytes.as_chunks() else { return None };
    let decode = match units.first()? {
        [0xff, 0xfe] => u16::from_le_bytes,
        [0xfe, 0xff] => u16::from_be_bytes,
        _ => return None,
    };
    char::decode_utf16(units.iter().copied().map(decode)).collect::<Result<_, _>>().ok()
}
