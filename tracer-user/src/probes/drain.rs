//! Empties the ring on a thread of its own, so that a pause in the collector loses nothing.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};

use aya::maps::{MapData, RingBuf};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::time::{ClockId, clock_gettime};

use crate::host::limits;

/// Probes wake this thread only for what is urgent.
const POLL_MS: u16 = 20;
const BATCH_BYTES: usize = 128 << 10;
/// More than a million records. Beyond it they wait in the ring, and then the probes count them as lost.
const QUEUED_BYTES: usize = 64 << 20;

/// Records in the order of the ring, each after its length.
#[derive(Clone)]
pub struct Batch {
    bytes: Bytes,
    /// The ring was found empty after this time, so no earlier record follows.
    pub complete_until_ns: Option<u64>,
}

impl Iterator for Batch {
    type Item = Bytes;

    fn next(&mut self) -> Option<Bytes> {
        let length = self.bytes.try_get_u32_ne().ok()?;
        Some(self.bytes.split_to(length as usize))
    }
}

/// The thread ends when this is dropped. A batch comes at least every `POLL_MS`, if only an empty one.
pub struct Drain {
    batches: Receiver<Batch>,
    previewed: VecDeque<Batch>,
    queued_bytes: Arc<AtomicUsize>,
}

/// The probes' clock.
pub fn monotonic_ns() -> u64 {
    let now = clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has a monotonic clock");
    std::time::Duration::from(now).as_nanos() as u64
}

impl Drain {
    pub fn start(ring: RingBuf<MapData>) -> std::io::Result<Self> {
        let (sender, batches) = channel();
        let queued_bytes = Arc::new(AtomicUsize::new(0));
        let queued = Arc::clone(&queued_bytes);
        // Edge-triggered, or a busy target would keep the thread from ever sleeping.
        let wakeups = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        wakeups.add(&ring, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0))?;
        std::thread::Builder::new()
            .name("drain".into())
            .spawn(move || run(ring, &wakeups, &sender, &queued))?;
        Ok(Self { batches, previewed: VecDeque::new(), queued_bytes })
    }

    /// For when there are no probes.
    pub fn idle() -> std::io::Result<Self> {
        let (sender, batches) = channel();
        std::thread::Builder::new().name("drain".into()).spawn(move || {
            while sender.send(Batch { bytes: Bytes::new(), complete_until_ns: Some(monotonic_ns()) }).is_ok()
            {
                std::thread::sleep(std::time::Duration::from_millis(2 * u64::from(POLL_MS)));
            }
        })?;
        Ok(Self { batches, previewed: VecDeque::new(), queued_bytes: Arc::default() })
    }

    pub fn next(&mut self) -> Option<Batch> {
        self.previewed.pop_front().or_else(|| self.batches.recv().ok()).inspect(|batch| self.release(batch))
    }

    /// The batches that are waiting.
    pub fn waiting(&mut self) -> Vec<Batch> {
        let previewed = std::mem::take(&mut self.previewed);
        previewed.into_iter().chain(self.batches.try_iter()).inspect(|batch| self.release(batch)).collect()
    }

    /// A copy of the waiting batch that has `index` others before it. It still counts as queued.
    pub fn preview(&mut self, index: usize) -> Option<Batch> {
        while self.previewed.len() <= index {
            self.previewed.push_back(self.batches.try_recv().ok()?);
        }
        Some(self.previewed[index].clone())
    }

    fn release(&self, batch: &Batch) {
        self.queued_bytes.fetch_sub(batch.bytes.len(), Ordering::Relaxed);
    }
}

fn run(
    mut ring: RingBuf<MapData>,
    wakeups: &Epoll,
    batches: &Sender<Batch>,
    queued_bytes: &Arc<AtomicUsize>,
) {
    limits::prefer_this_thread();
    let mut buffer = BytesMut::new();
    loop {
        let began_ns = monotonic_ns();
        while buffer.len() < BATCH_BYTES
            && let Some(record) = ring.next()
        {
            if buffer.capacity() - buffer.len() < record.len() + 4 {
                buffer.reserve(BATCH_BYTES);
            }
            buffer.put_u32_ne(record.len() as u32);
            buffer.put_slice(&record);
        }
        let is_empty = buffer.len() < BATCH_BYTES;
        let batch = Batch { bytes: buffer.split().freeze(), complete_until_ns: is_empty.then_some(began_ns) };
        queued_bytes.fetch_add(batch.bytes.len(), Ordering::Relaxed);
        if batches.send(batch).is_err() {
            return;
        }
        while queued_bytes.load(Ordering::Relaxed) > QUEUED_BYTES && Arc::strong_count(queued_bytes) > 1 {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        if is_empty {
            let _ = wakeups.wait(&mut [EpollEvent::empty()], POLL_MS);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_preview_misses_no_batch_that_is_still_waiting() {
        let (sender, batches) = channel();
        (1..=3)
            .for_each(|ns| sender.send(Batch { bytes: Bytes::new(), complete_until_ns: Some(ns) }).unwrap());
        let mut drain = Drain { batches, previewed: VecDeque::new(), queued_bytes: Arc::default() };
        let times =
            |drain: &mut Drain| Vec::from_iter((0..).map_while(|at| drain.preview(at)?.complete_until_ns));
        assert_eq!(times(&mut drain), [1, 2, 3]);
        assert_eq!(drain.next().unwrap().complete_until_ns, Some(1));
        assert_eq!(times(&mut drain), [2, 3]);
    }
}
