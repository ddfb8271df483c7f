//! Takes heap probes off, quickly and without making anyone wait.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::time::Duration;

use crate::ids::Pid;
use crate::lock;

/// Dropping it detaches, and then blocks for about a tenth of a second.
pub type Link = Box<dyn Send>;

/// The probes on one allocator in one process. They stay until this is dropped or their tripwire is pulled.
pub struct Attachment(Arc<Mutex<Links>>);

struct Links {
    /// Each group is closed in its order by a thread of its own.
    groups: Vec<Vec<Link>>,
    /// The registry waits until no such sender is left.
    alive: mpsc::Sender<()>,
    closers: Weak<()>,
}

impl Links {
    fn close(&mut self) {
        for group in self.groups.drain(..) {
            let tokens = (self.alive.clone(), self.closers.upgrade());
            // If no thread can be had, the links are closed here.
            let _ = std::thread::Builder::new()
                .name("detach".into())
                .stack_size(64 << 10)
                .spawn(move || drop((group, tokens)));
        }
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        self.close();
    }
}

/// Lets the thread that drains the ring take probes off the moment that their window ends, whatever the collector
/// is busy with.
#[derive(Clone, Default)]
pub struct Tripwires(Arc<Mutex<HashMap<Pid, Vec<Wire>>>>);

type Wire = Weak<Mutex<Links>>;

impl Tripwires {
    pub fn pull(&self, pid: Pid) {
        let attachments = lock(&self.0).remove(&pid).unwrap_or_default();
        attachments.iter().filter_map(Weak::upgrade).for_each(|links| lock(&links).close());
    }
}

pub struct Registry {
    pub tripwires: Tripwires,
    alive: Option<mpsc::Sender<()>>,
    all_closed: mpsc::Receiver<()>,
    /// Each thread that is closing links has a share.
    closers: Arc<()>,
}

impl Registry {
    pub fn new() -> Self {
        let (alive, all_closed) = mpsc::channel();
        Self { tripwires: Tripwires::default(), alive: Some(alive), all_closed, closers: Arc::default() }
    }

    pub fn adopt(&self, pid: Pid, groups: Vec<Vec<Link>>) -> Attachment {
        let alive = self.alive.clone().expect("the sender is there until the drop");
        let closers = Arc::downgrade(&self.closers);
        let attachment = Attachment(Arc::new(Mutex::new(Links { groups, alive, closers })));
        let mut wires = lock(&self.tripwires.0);
        wires.retain(|_, attachments| attachments.iter().any(|links| links.strong_count() > 0));
        wires.entry(pid).or_default().push(Arc::downgrade(&attachment.0));
        attachment
    }

    /// Waits until the probes that are coming off are gone.
    pub fn settle(&self) {
        while Arc::strong_count(&self.closers) > 1 {
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

impl Drop for Registry {
    /// Waits until every attachment has been dropped and its probes are gone.
    fn drop(&mut self) {
        self.alive = None;
        let _ = self.all_closed.recv();
    }
}
