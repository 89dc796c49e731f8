//! Remote keys: the input changes a sound key, which is sealed again, unpacked and used on a simulated network.
//!
//! Whatever the key claims, the owner's memory outside its region stays as it was.
#![no_main]

#[allow(dead_code, reason = "the engine's tests use the rest")]
#[path = "../../tests/engine/rig.rs"]
mod rig;

use rig::{A, B, Buffer, Fabric, Rig};
use ucp::raw::Span;
use ucp::{AtomicOp, MapOptions};
use uct::seal::Seal;

const KEY: Seal = Seal { name: "remote key", magic: *b"rK", version: 2, max_body: 8192 };
const LEN: usize = 256;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&[choice, offset], changes)) = input.split_first_chunk() else { return };
    let mut memory = vec![0; 3 * LEN];
    let (mut rig, endpoint) =
        Rig::connected([Fabric::SimStream, Fabric::SimVerbs][usize::from(choice & 1)], &[]);
    let _ = rig.engine(A).unpack_key(endpoint, input);

    let span = Span::of_mut(&mut memory).slice(LEN, LEN);
    // SAFETY: the memory outlives the region.
    let region = unsafe { rig.engine(B).context().map_raw(span, MapOptions::new()) }.unwrap();
    let mut body = KEY.open(&region.pack_key().unwrap()).unwrap().to_vec();
    body.resize(if choice & 2 == 0 { body.len() } else { changes.len() }, 0);
    body.iter_mut().zip(changes).for_each(|(byte, change)| *byte ^= change);
    let Ok(key) = KEY.close(&body).and_then(|sealed| rig.engine(A).unpack_key(endpoint, &sealed)) else {
        return;
    };

    let (mut long, mut room, mut word) = (Buffer::room(LEN / 2), Buffer::room(LEN / 2), Buffer::room(8));
    let (engine, offset) = (rig.engine(A), u64::from(offset) << (choice >> 2));
    let posts = [
        engine.put(endpoint, &key, offset, long.source(), 0),
        engine.get(endpoint, &key, offset, room.sink(), 0),
        engine.atomic(endpoint, &key, offset, AtomicOp::Add(1u64), Some(word.sink()), 0),
        engine.flush(endpoint, 0),
    ];
    posts.into_iter().flatten().for_each(|posted| _ = rig.wait(A, posted));
    drop((region, rig));
    assert!(memory[..LEN].iter().chain(&memory[2 * LEN..]).all(|&byte| byte == 0));
});
