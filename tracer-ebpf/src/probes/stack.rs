//! Captures the current user stack, without frame pointers.
//!
//! The probe walks the stack itself with the rules that the collector has taught it. A stack that it has sent
//! before costs the ring nothing but a hash. At code without a rule it sends the rest of the stack's memory; the
//! collector unwinds that, and teaches the missing rules.

use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, LruHashMap};
use tracer_ebpf::arch::PAGE_SIZE;
use tracer_ebpf::records::{Frames, Header, NO_STACK, STACK_SENT, flag, kind};
use tracer_ebpf::tables::{MAX_PROCESSES, Runtimes};
use tracer_ebpf::unwind::{Cursor, INTERRUPTED, MAX_FRAMES, Rule, Step, rule_key};

use crate::kernel::{self, field};
use crate::python;
use crate::ring::{self, Wake};
use crate::scratch::{self, BytesRecord, MAX_WORDS, Scratch, mix};
use crate::targets::Traced;

/// The most stack memory that is sent, in pages.
const MAX_PAGES: u64 = 128;
const SENT_STACKS: u32 = 1 << 18;
const NO_PAGE: u64 = 1;

#[map]
static RULES: LruHashMap<u64, Rule> = LruHashMap::with_max_entries(1 << 17, 0);

#[map]
static RUNTIMES: HashMap<u32, Runtimes> = HashMap::with_max_entries(MAX_PROCESSES / 8, 0);

/// Hashes that the collector knows. A stack that is displaced from here is merely sent again.
#[map]
static SENT: Array<u64> = Array::with_max_entries(SENT_STACKS, 0);

// What `walk_frame` returns.
const MORE: u32 = 0;
const ROOT: u32 = 1;
const CUT: u32 = 2;
const NO_RULE: u32 = 3;

/// Sends what the collector needs to know the stack at `start`, and gives the value for a `stack` field.
#[inline(always)]
pub fn capture(header: &Header, traced: &mut Traced, start: Cursor) -> u64 {
    scratch::with_slot(|slot| {
        let scratch = scratch::slot(slot)?;
        scratch.frames.head.header = *header;
        scratch.frames.head.layout = traced.target.layout;
        scratch.frames.head.resume = start;
        scratch.python.thread = traced.thread.python_thread;
        walk_stack(slot, traced.target.lineage);
        let scratch = scratch::slot(slot)?;
        traced.thread.python_thread = scratch.python.thread;
        Some(scratch.frames.head.stack)
    })
    .unwrap_or(NO_STACK)
}

/// Where it is noted that the collector knows `hash`.
#[inline(always)]
pub fn sent_entry(hash: u64) -> Option<&'static mut u64> {
    // SAFETY: the pointer is into the map. A race between CPUs only sends something twice.
    SENT.get_ptr_mut(hash as u32 % SENT_STACKS).map(|sent| unsafe { &mut *sent })
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn walk_stack(slot: u32, lineage: u32) -> u32 {
    let Some(scratch) = scratch::slot(slot) else { return CUT };
    // SAFETY: the entry is copied at once, and any bytes are valid for it.
    match unsafe { RUNTIMES.get(lineage) } {
        Some(runtimes) => scratch.runtimes = *runtimes,
        None => (scratch.runtimes.salt, scratch.runtimes.python.interpreters) = (0, 0),
    }
    let head = &mut scratch.frames.head;
    head.layout ^= scratch.runtimes.salt;
    head.stack = head.layout ^ u64::from(head.header.image);
    scratch.length = 0;
    scratch.buffer.head.value = NO_PAGE;
    let has_python = scratch.runtimes.python.interpreters != 0;
    let end = walk_native(slot);
    if has_python {
        python::walk(slot);
    }
    if end == NO_RULE {
        send_memory(slot);
    }

    let Some(scratch) = scratch::slot(slot) else { return CUT };
    let head = &mut scratch.frames.head;
    head.header.kind = kind::FRAMES;
    head.header.flags = if end == ROOT { flag::ROOTED } else { 0 };
    if end == NO_RULE {
        head.stack = STACK_SENT;
        send_frames(scratch, Wake::Now);
        return end;
    }
    // The top bit keeps a hash apart from the special values.
    let hash = mix(head.stack, end.into()) | 1 << 63;
    head.stack = hash;
    if let Some(sent) = sent_entry(hash)
        && *sent != hash
        && send_frames(scratch, Wake::Later)
    {
        *sent = hash;
    }
    end
}

#[inline(always)]
fn walk_native(slot: u32) -> u32 {
    for _ in 0..=MAX_FRAMES {
        let end = walk_frame(slot);
        if end != MORE {
            return end;
        }
    }
    CUT
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn walk_frame(slot: u32) -> u32 {
    let Some(scratch) = scratch::slot(slot).filter(|scratch| scratch.length < MAX_FRAMES as u64) else {
        return CUT;
    };
    let pc = scratch.frames.head.resume.pc;
    let key = rule_key(scratch.frames.head.layout, pc);
    let Some(cached) = scratch::cached_rule(slot, key) else { return CUT };
    if cached.0 != key {
        // SAFETY: the rule is copied at once, and any bytes are a rule.
        let Some(rule) = (unsafe { RULES.get(key) }) else { return NO_RULE };
        *cached = (key, *rule);
    }
    scratch.push(pc & !INTERRUPTED);

    let page = &raw mut scratch.buffer;
    // SAFETY: nothing else refers to the buffer during the step.
    let read = |address| stack_word(unsafe { &mut *page }, address);
    if cached.1.kind == Rule::JAVA {
        let [method, position] = Rule::java_words(&scratch.frames.head.resume, read);
        scratch.push(method);
        scratch.push(position);
    }
    match cached.1.step(&mut scratch.frames.head.resume, read) {
        Step::Caller => MORE,
        Step::Root => ROOT,
        Step::Cut => CUT,
    }
}

/// Reads through a copy of one page: a helper call for each word would cost several times as much.
#[inline(always)]
fn stack_word(page: &mut BytesRecord, address: u64) -> u64 {
    let start = address & !(PAGE_SIZE - 1);
    if page.head.value != start {
        page.head.value = start;
        kernel::read_user(start, &mut page.bytes);
    }
    let offset = (address & (PAGE_SIZE - 8)) as usize;
    // SAFETY: the offset is aligned and within the page.
    unsafe { page.bytes.as_ptr().add(offset).cast::<u64>().read() }
}

#[inline(always)]
fn send_frames(scratch: &mut Scratch, wake: Wake) -> bool {
    let frames = kernel::load(&scratch.length) % MAX_WORDS as u64;
    let sent = ring::is_below(7)
        && ring::send_prefix(&scratch.frames, size_of::<Frames>() as u64 + frames * 8, wake);
    if !sent {
        scratch.frames.head.stack = NO_STACK;
    }
    sent
}

/// Sends the pages from where the walk stopped up to the base of the stack.
#[inline(always)]
fn send_memory(slot: u32) {
    let Some(scratch) = scratch::slot(slot) else { return };
    let sp = scratch.frames.head.resume.sp;
    let task = kernel::current_task();
    let main_base: u64 = field!(task, task_mm, mm_start_stack);
    // glibc and musl keep a thread's control block just above its stack.
    let thread_base: u64 = field!(task, task_thread_pointer);
    let size = main_base.wrapping_sub(sp).min(thread_base.wrapping_sub(sp));
    // On a coroutine's or a signal's stack the base is unknown, and the first gap ends the copy.
    let base_is_known = u32::from(size < MAX_PAGES * PAGE_SIZE);

    scratch.buffer.head.header = Header { kind: kind::STACK_PAGE, ..scratch.frames.head.header };
    scratch.buffer.head.value = sp & !(PAGE_SIZE - 1);
    let last = sp.saturating_add(size);
    for _ in 0..MAX_PAGES {
        if send_page(slot, last, base_is_known) != MORE {
            break;
        }
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn send_page(slot: u32, last: u64, skip_gaps: u32) -> u32 {
    let Some(scratch) = scratch::slot(slot) else { return CUT };
    let page = &mut scratch.buffer;
    if page.head.value > last || !ring::is_below(6) {
        return CUT;
    }
    if kernel::read_user(page.head.value, &mut page.bytes) {
        ring::send_prefix(page, size_of::<BytesRecord>() as u64, Wake::Later);
    } else if skip_gaps == 0 {
        return CUT;
    }
    page.head.value += PAGE_SIZE;
    MORE
}
