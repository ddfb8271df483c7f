//! Follows processes through fork, exec and exit.

use tracer_ebpf::records::{Exec, Exit, Fork, Header, flag};

use super::code::{Code, NamedFile};
use super::{Collector, Tracked, root_of};
use crate::host::Process;
use crate::ids::{JobId, PAGE_SIZE, Pid, ProcessId};
use crate::ledger::{Counters, Ending, Start};
use crate::probes::Record;

pub fn process_id(pid: u32, image: u32) -> ProcessId {
    ProcessId { pid: Pid(pid), image }
}

impl Collector {
    pub(super) fn handle_newcomer(&mut self, id: ProcessId, header: Header, record: Record) {
        match record {
            Record::Fork(fork, name) => self.handle_fork(id, &fork, name),
            Record::Exec(exec, name) => self.handle_exec(id, &exec, name),
            // The program's file comes just ahead of its exec.
            Record::File { inode, path } => {
                self.programs.insert(id, NamedFile { path, inode, is_in_memory: false });
            }
            _ if self.strangers.contains(&id) => {}
            _ if self.adopt(id).is_some() => self.handle(header, record),
            _ => _ = self.strangers.insert(id),
        }
    }

    /// Takes in a process whose fork or exec record was lost.
    fn adopt(&mut self, id: ProcessId) -> Option<()> {
        (self.probes.losses().process_events > 0).then_some(())?;
        let process = Process::find(id.pid)?;
        let relatives = [Some(id.pid), process.parent()];
        let relative = self.processes.iter().find(|(known, _)| relatives.contains(&Some(known.pid)));
        let job = relative.map(|(_, tracked)| tracked.job).unwrap_or_else(|| self.new_job(None));
        let mut tracked = self.inspect(process, job).ok()?;
        self.follow(process, &mut tracked).ok()?;
        if let Some(&former) = self.processes.keys().find(|known| known.pid == id.pid) {
            self.end(former, crate::probes::monotonic_ns(), Ending::Unknown, None);
        }
        self.admit(
            id,
            crate::probes::monotonic_ns(),
            process.name(),
            Start::Attached,
            process.parent(),
            tracked,
        );
        self.update_heap(id, None);
        Some(())
    }

    fn handle_fork(&mut self, id: ProcessId, fork: &Fork, name: String) {
        let parent_id = process_id(fork.parent_pid, fork.parent_image);
        let Some(parent) = self.processes.get(&parent_id) else { return };
        let (code, budget) = (
            parent.code.forked(id.pid, fork.header.time_ns),
            self.new_budget(parent.job, fork.header.time_ns, 0),
        );
        let mut tracked = Tracked {
            census: parent.census.forked(),
            ..Tracked::new(code, parent.languages.lineage, parent.job, budget)
        };
        tracked.languages.start(&tracked.code);
        let start = Start::Forked { parent: parent_id };
        self.admit(id, fork.header.time_ns, name, start, Some(parent_id.pid), tracked);
        self.update_heap(id, Some(fork.header.time_ns));
    }

    fn handle_exec(&mut self, id: ProcessId, exec: &Exec, name: String) {
        let previous_id = process_id(exec.previous_pid, exec.previous_image);
        let previous_code = self.processes.get(&previous_id).map(|previous| previous.code.clone());
        let Some(root) = root_of(id.pid, previous_code.as_ref().map(|code| code.root.clone())) else {
            return;
        };
        let kin = self.jobs.kin.get(&previous_id).copied();
        let job = Some(JobId(exec.job as u32)).filter(|job| self.jobs.all.contains_key(job));
        let job = job.unwrap_or_else(|| self.new_job(None));
        let budget = self.new_budget(job, exec.header.time_ns, 0);
        let mut tracked = Tracked::new(Code::new(id.pid, exec.header.time_ns, root), id.image, job, budget);

        // After vfork the previous process is the parent, which lives on.
        let replacing = Some(previous_id).filter(|previous| previous.pid == id.pid);
        if let Some(previous) = replacing.and_then(|previous| self.remove(previous)) {
            (tracked.budget, tracked.census.labels) = (previous.budget, previous.census.labels);
            if exec.header.flags & flag::NEW_LEADER == 0 {
                tracked.heap = previous.heap.after_exec();
            }
        }
        if let Some(program) = self.programs.remove(&id) {
            tracked.code.add_program(&mut self.modules, &program, exec.code_start, exec.entry);
        }
        let parent = if replacing.is_some() {
            kin.and_then(|kin| kin.parent).or_else(|| Process::find(id.pid)?.parent())
        } else {
            Some(previous_id.pid)
        };
        self.admit(id, exec.header.time_ns, name, Start::Executed { replacing }, parent, tracked);
        self.attaching(id, |Tracked { heap, code, budget, .. }, probes| {
            // Under a budget it can wait: many programs end before their allocator is seen.
            if let (Some(previous), Some(window), [], false) =
                (previous_code, budget.open_window(), &code.allocators[..], budget.governor.has_budget())
            {
                heap.anticipate(probes, code, &previous.allocators, window);
            }
        });
        self.start_languages(id);
        self.update_heap(id, Some(exec.header.time_ns));
    }

    pub(super) fn handle_exit(&mut self, id: ProcessId, exit: &Exit) {
        let status = exit.status as i32;
        let ending = match libc::WTERMSIG(status) {
            0 => Ending::Exit(libc::WEXITSTATUS(status) as u8),
            libc::SIGKILL if exit.last.is_oom_victim != 0 => Ending::OomKill,
            signal => Ending::Signal(signal as u8),
        };
        let [file, anonymous, swap, shared] = exit.last.counters.map(|pages| pages.max(0) as u64 * PAGE_SIZE);
        let counters = Counters {
            anonymous,
            file,
            shared,
            swap,
            peak: exit.last.peak_pages * PAGE_SIZE,
            ..Counters::default()
        };
        self.end(id, exit.header.time_ns, ending, (exit.last.is_counted != 0).then_some(counters));
    }

    pub(super) fn end(&mut self, id: ProcessId, at_ns: u64, ending: Ending, counters: Option<Counters>) {
        self.close_budget(id);
        self.remove(id);
        self.audit.iter_mut().for_each(|audit| audit.note_end(id.pid, self.processes.is_empty()));
        self.ledger.end(id, self.time(at_ns), ending, counters);
    }
}
