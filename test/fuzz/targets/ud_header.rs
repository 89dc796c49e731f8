//! UD's datagrams and addresses. What parses is within its limits, and is what the bytes said.
//!
//! The parser is private to `uct`, so its source is compiled in here, among the modules that it expects.
#![no_main]

#[allow(dead_code, reason = "the sending side is not fuzzed")]
#[path = "../../../uct/src/ib"]
mod ib {
    pub mod address;
    pub mod framing;

    pub mod ud {
        mod wire;

        mod protocol {
            mod sack;
            mod sequence;

            pub(super) use sack::Sack;
        }

        use wire::{Address, HEADER_LEN, MAX_MESSAGE, Packet, Secret};
        use zerocopy::IntoBytes;

        /// Zeros, so that the fuzzer soon gets past it.
        const SECRET: Secret = [0; 16];

        pub fn check(input: &[u8]) {
            if let Ok(address) = Address::unpack(input) {
                assert!(address.pack().len() == input.len() && !address.host.contains(char::is_control));
            }
            let Some((header, packet)) = wire::parse(input, &SECRET) else { return };
            let (head, body) = input.split_at(HEADER_LEN);
            assert_eq!(header.as_bytes(), head);
            assert!(match packet {
                Packet::Data => body.len() <= MAX_MESSAGE,
                Packet::Ack(sack) =>
                    body.strip_prefix(sack.as_bytes()).unwrap().iter().all(|&byte| byte == 0),
                Packet::Welcome(name) => name.as_bytes() == body,
                Packet::Probe(sender) | Packet::Close(sender) => sender.as_bytes() == body,
                Packet::Closed | Packet::Reset => body.is_empty(),
                Packet::Hello(hello) => {
                    assert!(!format!("{} {}", hello.origin, hello.host).contains(char::is_control));
                    assert!(hello.greeting.len() <= crate::MAX_GREETING);
                    body.starts_with(&SECRET) && body.ends_with(&hello.greeting)
                }
            });
        }
    }
}

use uct::MAX_GREETING;

libfuzzer_sys::fuzz_target!(|input: &[u8]| ib::ud::check(input));
