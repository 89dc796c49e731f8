//! Put, get, atomic operations, fence and flush.

use ucp::raw::{EndpointId, Engine, Posted, Sink, Source, Span};
use ucp::{AtomicOp, RemoteKey, Word};
use ucs::mem::TINY;
use ucs::{Error, Status};

use super::request::{detach, wait};
use crate::abi::*;
use crate::boundary::{calling_back, catching, field, guard, refuse, report};
use crate::datatype::{Buffer, array, contiguous, finish};
use crate::endpoint::Endpoint;
use crate::operation::{NO_PARAMS, Operation, Params, Post, Started};
use crate::request::{Kind, Outcome};
use crate::worker::{Worker, post, post_buffer};

/// A key, and the offset in its region of the owner's `address`. One before the start wraps round, out of range.
unsafe fn find<'a>(rkey: ucp_rkey_h, address: u64) -> Option<(&'a RemoteKey, u64)> {
    rkey.as_ref().map(|key| (key, address.wrapping_sub(key.address())))
}

unsafe fn locate<'a>(rkey: ucp_rkey_h, address: u64) -> Result<(&'a RemoteKey, u64), Status> {
    find(rkey, address).ok_or_else(|| refuse("its remote key is null"))
}

/// Logs why the engine refused an access, unless it is that the endpoint has failed.
#[cold]
fn refused(status: Status) -> Status {
    let why = match status {
        Status::OutOfRange => "it reaches outside the memory that its key names",
        Status::InvalidAddress => "the memory is no longer mapped, or was mapped without that right",
        Status::InvalidParam => "its key is another peer's, or it is an atomic on a word that is not aligned",
        Status::Unsupported => "it is an atomic operation on a GPU's memory, or one of 32 bits on a card",
        _ => return status,
    };
    report("a one-sided operation is refused", &Error::new(status, why))
}

/// Writes to a peer's memory. It is complete once the buffer may be reused, and has landed after a flush.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_put_nbx(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    post_buffer!(Worker::of_endpoint(ep), put_short, put(ep, buffer, count, remote_addr, rkey, param))
}

#[inline(never)]
unsafe extern "C-unwind" fn put_short(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    Operation::new(Kind::OneSided, Worker::of_endpoint(ep), param)
        .reading(buffer, count)
        .at_once(|engine, span| {
            let Some((key, offset)) = find(rkey, remote_addr).filter(|_| span.len() <= TINY) else {
                return false;
            };
            engine.put_at_once(Endpoint::of(ep).id, key, offset, Source::contiguous(span))
        })
        .unwrap_or_else(|| put(ep, buffer, count, remote_addr, rkey, param))
}

#[inline(never)]
unsafe extern "C-unwind" fn put(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let (to, operation) =
        (Endpoint::of(ep).id, Operation::new(Kind::OneSided, Worker::of_endpoint(ep), param));
    if operation.params.datatype() == UCP_DATATYPE_SGL {
        return put_list(ep, buffer.cast(), count, param);
    }
    operation.reading(buffer, count).run(|worker, post| {
        if count == 0 {
            return Ok(Started::Done(Outcome::local(Ok(()), 0)));
        }
        let (key, offset) = locate(rkey, remote_addr)?;
        if post.must_end {
            return Started::if_done(
                worker.engine().try_put(to, key, offset, post.source()).map_err(refused)?,
            );
        }
        worker.engine().put(to, key, offset, post.source(), post.cookie).map(Into::into).map_err(refused)
    })
}

/// Puts each segment by itself. The flush that follows stands for them all.
#[cold]
unsafe fn put_list(
    ep: ucp_ep_h,
    local: *const ucp_dt_local_sgl_t,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    calling_back(|| match put_segments(ep, local, count, Params::new(param)) {
        Ok(()) => ucp_ep_flush_nbx(ep, param),
        Err(status) => Operation::new(Kind::OneSided, Worker::of_endpoint(ep), param).fail(status),
    })
}

unsafe fn put_segments(
    ep: ucp_ep_h,
    local: *const ucp_dt_local_sgl_t,
    count: usize,
    params: Params,
) -> Result<(), Status> {
    let remote = params.remote().cast::<ucp_dt_remote_sgl_t>();
    let malformed =
        || refuse("a put of a list needs local and remote lists with the same lengths, and no strides");
    if remote.is_null()
        || params.remote_count() != count
        || (*local).field_mask & (UCP_DT_LOCAL_SGL_FIELD_COUNTS | UCP_DT_LOCAL_SGL_FIELD_STRIDES) != 0
    {
        return Err(malformed());
    }
    let buffers =
        array(field!(local.buffers if UCP_DT_LOCAL_SGL_FIELD_BUFFERS).ok_or_else(malformed)?, count);
    let lengths =
        array(field!(local.lengths if UCP_DT_LOCAL_SGL_FIELD_LENGTHS).ok_or_else(malformed)?, count);
    let addresses = array(
        field!(remote.remote_addrs if UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS).ok_or_else(malformed)?,
        count,
    );
    let keys = array(field!(remote.rkeys if UCP_DT_REMOTE_SGL_FIELD_RKEYS).ok_or_else(malformed)?, count);
    if field!(remote.lengths if UCP_DT_REMOTE_SGL_FIELD_LENGTHS)
        .is_some_and(|remote| array(remote, count) != lengths)
    {
        return Err(malformed());
    }
    for at in 0..count {
        let answer = ucp_put_nbx(ep, buffers[at], lengths[at], addresses[at], keys[at], &NO_PARAMS);
        if let Some(status) = Status::from_code(detach(answer)) {
            // The failure tells the client that its buffers are free, so the earlier segments have to end first.
            wait(Endpoint::of(ep).worker, ucp_ep_flush_nbx(ep, &NO_PARAMS));
            return Err(status);
        }
    }
    Ok(())
}

/// Reads a peer's memory.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_get_nbx(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    count: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    post_buffer!(Worker::of_endpoint(ep), get_short, get(ep, buffer, count, remote_addr, rkey, param))
}

#[inline(never)]
unsafe extern "C-unwind" fn get_short(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    count: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    Operation::new(Kind::OneSided, Worker::of_endpoint(ep), param)
        .writing(buffer, count)
        .at_once(|engine, span| {
            let Some((key, offset)) = find(rkey, remote_addr).filter(|_| span.len() <= TINY) else {
                return false;
            };
            engine.get_at_once(Endpoint::of(ep).id, key, offset, Sink::contiguous(span))
        })
        .unwrap_or_else(|| get(ep, buffer, count, remote_addr, rkey, param))
}

#[inline(never)]
unsafe extern "C-unwind" fn get(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    count: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let (to, operation) =
        (Endpoint::of(ep).id, Operation::new(Kind::OneSided, Worker::of_endpoint(ep), param));
    operation.writing(buffer, count).run(|worker, post| {
        if count == 0 {
            return Ok(Started::Done(Outcome::local(Ok(()), 0)));
        }
        let (key, offset) = locate(rkey, remote_addr)?;
        if post.must_end {
            return Started::if_done(worker.engine().get_at_once(to, key, offset, post.sink()));
        }
        worker.engine().get(to, key, offset, post.sink(), post.cookie).map(Into::into).map_err(refused)
    })
}

/// An atomic operation, apart from its width.
struct Atomic<'a> {
    opcode: ucp_atomic_op_t,
    operand: *const c_void,
    reply: *mut c_void,
    place: (EndpointId, &'a RemoteKey, u64),
}

impl Atomic<'_> {
    #[inline(always)]
    unsafe fn op<W: Word>(&self) -> Option<AtomicOp<W>> {
        let (operand, reply) = (self.operand.cast::<W>().read_unaligned(), self.reply.cast::<W>());
        Some(match self.opcode {
            UCP_ATOMIC_OP_ADD => AtomicOp::Add(operand),
            UCP_ATOMIC_OP_AND => AtomicOp::And(operand),
            UCP_ATOMIC_OP_OR => AtomicOp::Or(operand),
            UCP_ATOMIC_OP_XOR => AtomicOp::Xor(operand),
            UCP_ATOMIC_OP_SWAP => AtomicOp::Swap(operand),
            UCP_ATOMIC_OP_CSWAP if !reply.is_null() => {
                AtomicOp::CompareSwap { expected: operand, new: reply.read_unaligned() }
            }
            _ => return None,
        })
    }

    #[inline(always)]
    unsafe fn at_once<W: Word>(self, engine: &mut Engine) -> bool {
        let (to, key, offset) = self.place;
        let old = self.op::<W>().and_then(
            #[inline(always)]
            |op| engine.atomic_at_once(to, key, offset, op, !self.reply.is_null()),
        );
        if let Some(old) = old.filter(|_| !self.reply.is_null()) {
            self.reply.cast::<W>().write_unaligned(old);
        }
        old.is_some()
    }

    /// Either buffer may be a device's.
    unsafe fn post<W: Word>(self, engine: &mut Engine, post: Post<'_>) -> Result<Posted, Status> {
        let (mut operand, mut new) = ([0; size_of::<u64>()], [0; size_of::<u64>()]);
        let width = size_of::<W>();
        if self.opcode == UCP_ATOMIC_OP_CSWAP && !self.reply.is_null() {
            post.source().read(&mut new[..width])?;
        }
        let word = Buffer::Contiguous(Span::new(self.operand.cast_mut().cast(), width));
        let word =
            word.locate(engine.context(), None).map_err(|error| report("an atomic operation", &error))?;
        let read = word.source(None).read(&mut operand[..width]);
        finish(word.description());
        read?;
        let reply = if self.reply.is_null() { self.reply } else { new.as_mut_ptr().cast() };
        let op = Self { operand: operand.as_ptr().cast(), reply, ..self }
            .op::<W>()
            .ok_or_else(|| refuse("its opcode is unknown, or is UCP_ATOMIC_OP_CSWAP with no reply buffer"))?;
        let (to, key, offset) = self.place;
        engine
            .atomic(to, key, offset, op, (!self.reply.is_null()).then(|| post.sink()), post.cookie)
            .map_err(refused)
    }
}

/// Runs an atomic operation on one aligned word of a peer's, whose width of 4 or 8 is the datatype's. `buffer` holds
/// the operand, and the old value goes to `reply_buffer` if there is one. `UCP_ATOMIC_OP_CSWAP` compares with
/// `buffer`, and takes the new value from `reply_buffer`.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_atomic_op_nbx(
    ep: ucp_ep_h,
    opcode: ucp_atomic_op_t,
    buffer: *const c_void,
    count: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    post_buffer!(
        Worker::of_endpoint(ep),
        atomic_short,
        atomic(ep, opcode, buffer, count, remote_addr, rkey, param)
    )
}

#[inline(never)]
unsafe extern "C-unwind" fn atomic_short(
    ep: ucp_ep_h,
    opcode: ucp_atomic_op_t,
    buffer: *const c_void,
    count: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let operation = Operation::new(Kind::OneSided, Worker::of_endpoint(ep), param);
    operation
        .reading(buffer, count)
        .at_once(|engine, span| {
            let Some((key, offset)) = find(rkey, remote_addr).filter(|_| count == 1) else { return false };
            let (reply, place) = (operation.params.reply_buffer(), (Endpoint::of(ep).id, key, offset));
            let atomic = Atomic { opcode, operand: buffer, reply, place };
            match span.len() {
                8 => atomic.at_once::<u64>(engine),
                4 => atomic.at_once::<u32>(engine),
                _ => false,
            }
        })
        .unwrap_or_else(|| atomic(ep, opcode, buffer, count, remote_addr, rkey, param))
}

#[inline(never)]
unsafe extern "C-unwind" fn atomic(
    ep: ucp_ep_h,
    opcode: ucp_atomic_op_t,
    buffer: *const c_void,
    count: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let (to, operation) =
        (Endpoint::of(ep).id, Operation::new(Kind::OneSided, Worker::of_endpoint(ep), param));
    let (datatype, reply) = (operation.params.datatype(), operation.params.reply_buffer());
    if count != 1 || ![contiguous(4), contiguous(8)].contains(&datatype) {
        return guard(|| {
            operation.fail(refuse("an atomic operation takes one contiguous element of 4 or 8 bytes"))
        });
    }
    operation.writing(reply, usize::from(!reply.is_null())).run(|worker, post| {
        let (key, offset) = locate(rkey, remote_addr)?;
        let atomic = Atomic { opcode, operand: buffer, reply, place: (to, key, offset) };
        let posted = if datatype == contiguous(8) {
            atomic.post::<u64>(&mut worker.engine(), post)
        } else {
            atomic.post::<u32>(&mut worker.engine(), post)
        };
        posted.map(Into::into)
    })
}

/// Makes each endpoint's later operations, messages included, take effect after its earlier ones.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_worker_fence(worker: ucp_worker_h) -> ucs_status_t {
    catching(|| {
        Worker::of(worker).enter().engine().fence();
        UCS_OK
    })
}

/// Completes once the endpoint's earlier one-sided operations are over at the peer. It fails if one of them did
/// with no request to say so.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_ep_flush_nbx(
    ep: ucp_ep_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    post!(Worker::of_endpoint(ep), flush_short, flush(ep, param))
}

#[inline(never)]
unsafe extern "C-unwind" fn flush_short(ep: ucp_ep_h, param: *const ucp_request_param_t) -> ucs_status_ptr_t {
    Operation::new(Kind::Flush, Worker::of_endpoint(ep), param)
        .at_once(|engine, _| engine.flush_at_once(Endpoint::of(ep).id))
        .unwrap_or_else(|| flush(ep, param))
}

#[inline(never)]
unsafe extern "C-unwind" fn flush(ep: ucp_ep_h, param: *const ucp_request_param_t) -> ucs_status_ptr_t {
    Operation::new(Kind::Flush, Worker::of_endpoint(ep), param)
        .run(|worker, post| worker.engine().flush(Endpoint::of(ep).id, post.cookie).map(Into::into))
}

/// Flushes every endpoint.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_worker_flush_nbx(
    worker: ucp_worker_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    Operation::new(Kind::Flush, Worker::of(worker), param)
        .run(|worker, post| Ok(worker.engine().flush_all(post.cookie).into()))
}
