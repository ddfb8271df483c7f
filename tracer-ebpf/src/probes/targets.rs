//! Which processes are traced, and what each of their threads is in the middle of.

use aya_ebpf::macros::map;
use aya_ebpf::maps::HashMap;
use tracer_ebpf::records::{Header, Name, kind};
use tracer_ebpf::tables::{Loss, MAX_PROCESSES, MAX_THREADS, Target};

use crate::kernel;
use crate::ring::{self, Wake};

/// A stack pointer that is further below a call's is on another stack, such as a coroutine's.
const DEEPEST_CALL: u64 = 16 << 10;

#[map]
pub static TARGETS: HashMap<u32, Target> = HashMap::with_max_entries(MAX_PROCESSES, 0);

#[map]
pub static THREADS: HashMap<u32, Thread> = HashMap::with_max_entries(MAX_THREADS, 0);

#[repr(C)]
pub struct Thread {
    /// As the tracer sees it.
    pub tid: u64,
    /// The outermost allocator call under way.
    pub call: Call,
    /// The program break when `brk` was entered.
    pub previous_break: u64,
    /// The address of its state in CPython, when that was last found.
    pub python_thread: u64,
}

#[repr(C)]
pub struct Call {
    /// The stack pointer at its entry, or zero if there is no call.
    pub sp: u64,
    pub size: u64,
    /// Where `posix_memalign` stores its result, or zero.
    pub result_at: u64,
    pub return_address: u64,
    /// The address of the probe that saw it begin.
    pub entered_at: u64,
    /// The low bits of its window's number.
    pub window: u32,
    /// The kind of record that its return gives.
    pub kind: u16,
    /// Unless it is nonzero, a return that is not seen is a loss.
    pub may_throw: u16,
}

/// The current thread of a traced process.
pub struct Traced {
    pub target: &'static mut Target,
    pub thread: &'static mut Thread,
}

/// The current process, if it is traced. This is the filter that every other process meets.
#[inline(always)]
pub fn current_target() -> Option<&'static mut Target> {
    find(kernel::current_ids().0).filter(|target| target.is_dormant == 0)
}

/// It may be dormant.
#[inline(always)]
pub fn find(global_pid: u32) -> Option<&'static mut Target> {
    // SAFETY: the map is preallocated, so an entry's memory stays valid even if it is deleted meanwhile.
    TARGETS.get_ptr_mut(global_pid).map(|target| unsafe { &mut *target })
}

#[inline(always)]
pub fn header(target: &Target, tid: u32, kind: u16) -> Header {
    Header { kind, flags: 0, image: target.image, pid: target.pid, tid, time_ns: kernel::now_ns() }
}

impl Traced {
    #[inline(always)]
    pub fn current() -> Option<Self> {
        Self::within(current_target()?)
    }

    #[inline(always)]
    pub fn within(target: &'static mut Target) -> Option<Self> {
        let key = kernel::current_ids().1;
        let thread = match THREADS.get_ptr_mut(key) {
            Some(thread) => thread,
            None => {
                introduce_thread();
                THREADS.get_ptr_mut(key)?
            }
        };
        // SAFETY: only the thread itself uses its entry.
        Some(Self { target, thread: unsafe { &mut *thread } })
    }

    #[inline(always)]
    pub fn header(&self, kind: u16) -> Header {
        header(self.target, self.thread.tid as u32, kind)
    }

    /// Whether the thread, whose stack pointer is `sp`, is inside an allocator call.
    ///
    /// A `longjmp` can leave a call without its return being seen. A call that is really under way still has its
    /// return address on the stack.
    #[inline(always)]
    pub fn is_in_allocator(&self, sp: u64) -> bool {
        let call = &self.thread.call;
        sp <= call.sp && call.sp - sp < DEEPEST_CALL && kernel::read_user_word(call.sp) == call.return_address
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn introduce_thread() -> i32 {
    let Some(target) = current_target() else { return 0 };
    let tid = kernel::visible_id(kernel::current_task());
    let call = Call {
        sp: 0,
        size: 0,
        result_at: 0,
        kind: 0,
        return_address: 0,
        entered_at: 0,
        window: 0,
        may_throw: 0,
    };
    let thread = Thread { tid: tid.into(), call, previous_break: 0, python_thread: 0 };
    if THREADS.insert(kernel::current_ids().1, &thread, 0).is_err() {
        ring::count(Loss::TableFull);
        return 0;
    }
    let record = Name { header: header(target, tid, kind::THREAD), name: kernel::current_name() };
    ring::send(&record, Wake::Later, Loss::Lifecycle);
    0
}
