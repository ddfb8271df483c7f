//! The probes that the keeper has on.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::Result;

use super::pool::Pool;
use super::programs::{Links, Programs};
use super::{Effort, Order};
use crate::host::load;
use crate::lock;

pub struct Holdings {
    programs: Arc<Programs>,
    held: Mutex<Vec<Held>>,
    pool: Pool,
}

struct Held {
    order: Arc<Order>,
    /// Missing while they are being attached.
    links: Option<Links>,
    /// It has forked meanwhile.
    has_forked: bool,
}

impl Holdings {
    pub fn new(programs: Programs) -> Self {
        Self { programs: Arc::new(programs), held: Mutex::default(), pool: Pool::default() }
    }

    pub fn has_multi(&self) -> bool {
        self.programs.has_multi()
    }

    pub fn pids(&self) -> Vec<u32> {
        lock(&self.held).iter().map(|held| held.order.pid).collect()
    }

    /// It can take long, and alarms are served meanwhile.
    pub fn attach(&self, order: Order) -> Result<Effort> {
        let order = Arc::new(order);
        self.programs.prepare(&order)?;
        lock(&self.held).push(Held { order: Arc::clone(&order), links: None, has_forked: false });
        let (began, began_cpu) = (Instant::now(), load::thread_time());
        let mut links = Links::default();
        let outcome = self.programs.link(&order, &mut links);
        let effort = Effort {
            cpu_ns: (load::thread_time() - began_cpu).as_nanos() as u64,
            wall_ns: began.elapsed().as_nanos() as u64,
        };
        let mut all = lock(&self.held);
        all.retain(|held| outcome.is_ok() || held.order.number != order.number);
        match all.iter_mut().find(|held| held.order.number == order.number) {
            Some(held) if held.has_forked && links.stay_in_children() => {
                held.links = Some(links);
                self.clean(&order);
            }
            Some(held) => held.links = Some(links),
            None => self.pool.run(move || drop(links)),
        }
        outcome.map(|()| effort)
    }

    pub fn release(&self, is_meant: impl Fn(&Order) -> bool) {
        for held in lock(&self.held).extract_if(.., |held| is_meant(&held.order)) {
            self.pool.run(move || drop(held.links));
        }
    }

    /// Takes the breakpoints that a process has handed down out of its children.
    pub fn clean_children_of(&self, pid: u32) {
        for held in lock(&self.held).iter_mut().filter(|held| held.order.pid == pid) {
            held.has_forked = true;
            if held.links.as_ref().is_some_and(Links::stay_in_children) {
                self.clean(&held.order);
            }
        }
    }

    fn clean(&self, order: &Arc<Order>) {
        let (programs, order) = (Arc::clone(&self.programs), Arc::clone(order));
        self.pool.run_once(order.number, move || programs.sweep(&order));
    }

    pub fn settle(&self) {
        self.pool.wait_until_idle();
    }
}
