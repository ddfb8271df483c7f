//! Captures the current user stack, without frame pointers.
//!
//! The probe walks the stack itself with the rules that the collector has taught it. A stack that it has sent
//! before costs the ring nothing but a hash. At code without a rule it sends the rest of the stack's memory; the
//! collector unwinds that, and teaches the missing rules.

use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, LruHashMap};
use tracer_ebpf::arch::PAGE_SIZE;
use tracer_ebpf::records::{Frames, Header, NO_STACK, STACK_SENT, flag, kind};
use tracer_ebpf::unwind::{Cursor, INTERRUPTED, MAX_FRAMES, Rule, Step, rule_key};

use crate::kernel::{self, field};
use crate::ring::{self, Wake};
use crate::scratch::{self, BytesRecord, CACHED_RULES, Scratch};

/// The most stack memory that is sent, in pages.
const MAX_PAGES: u64 = 128;
const SENT_STACKS: u32 = 1 << 18;
const NO_PAGE: u64 = 1;

#[map]
static RULES: LruHashMap<u64, Rule> = LruHashMap::with_max_entries(1 << 17, 0);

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
pub fn capture(header: &Header, layout: u64, start: Cursor) -> u64 {
    scratch::with_slot(|slot| {
        scratch::slot(slot)?.frames.head =
            Frames { header: *header, stack: layout ^ u64::from(header.image), layout, resume: start };
        walk_stack(slot);
        Some(scratch::slot(slot)?.frames.head.stack)
    })
    .unwrap_or(NO_STACK)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn walk_stack(slot: u32) -> u32 {
    let Some(scratch) = scratch::slot(slot) else { return CUT };
    scratch.length = 0;
    scratch.buffer.head.value = NO_PAGE;
    let mut end = MORE;
    for _ in 0..MAX_FRAMES {
        end = walk_frame(slot);
        if end != MORE {
            break;
        }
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
    if let Some(sent) = SENT.get_ptr_mut(hash as u32 % SENT_STACKS) {
        // SAFETY: the pointer is into the map. A race between CPUs only sends a stack twice.
        let sent = unsafe { &mut *sent };
        if *sent != hash && send_frames(scratch, Wake::Later) {
            *sent = hash;
        }
    }
    end
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn walk_frame(slot: u32) -> u32 {
    let Some(scratch) = scratch::slot(slot) else { return CUT };
    let head = &mut scratch.frames.head;
    let pc = head.resume.pc;
    let key = rule_key(head.layout, pc);
    let cached = &mut scratch.rules[(key ^ key >> 10) as usize % CACHED_RULES];
    if cached.0 != key {
        // SAFETY: the rule is copied at once, and any bytes are a rule.
        let Some(rule) = (unsafe { RULES.get(key) }) else { return NO_RULE };
        *cached = (key, *rule);
    }
    scratch.frames.addresses[scratch.length as usize % MAX_FRAMES] = pc & !INTERRUPTED;
    scratch.length += 1;
    head.stack = mix(head.stack, pc);

    let page = &raw mut scratch.buffer;
    // SAFETY: nothing else refers to the buffer during the step.
    match cached.1.step(&mut head.resume, |address| stack_word(unsafe { &mut *page }, address)) {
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
fn mix(hash: u64, value: u64) -> u64 {
    let product = (hash ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 32
}

#[inline(always)]
fn send_frames(scratch: &mut Scratch, wake: Wake) -> bool {
    let frames = kernel::load(&scratch.length) % (2 * MAX_FRAMES as u64);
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
