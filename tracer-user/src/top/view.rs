//! What is chosen in the terminal view, and what the keys do to that.

use std::cmp::Reverse;
use std::sync::Arc;

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use crate::analysis::{Finding, ProcessReport, Report};
use crate::ids::Pid;
use crate::ledger::Memory;
use crate::output::words;
use crate::stacks::Frame;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Level {
    #[default]
    Processes,
    Sites,
    Stack,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Order {
    #[default]
    Suspicion,
    Growth,
    Size,
}

/// Rows move as a trace goes on, so a choice is kept by what it is and not by where.
type ProcessKey = (String, Pid, u64);
type FindingKey = (Option<Arc<Frame>>, Memory, bool);

#[derive(Default)]
pub struct View {
    pub report: Report,
    pub status: String,
    pub is_live: bool,
    pub is_paused: bool,
    pub level: Level,
    pub order: Order,
    /// It narrows the list of this level.
    pub search: String,
    pub is_typing: bool,
    /// Until one is chosen, it is the first.
    process: Option<ProcessKey>,
    finding: Option<FindingKey>,
    /// Which of the finding's stacks is shown, and from which frame.
    pub site: usize,
    pub first_frame: usize,
    pub is_unfolded: bool,
    /// How many rows the last drawing had room for.
    pub page: usize,
}

fn process_key(process: &ProcessReport) -> ProcessKey {
    (process.host.clone(), process.pid, process.start_ticks)
}

fn finding_key(process: &ProcessReport, finding: &Finding) -> FindingKey {
    (finding.frame.clone(), process.sites[finding.sites[0]].memory, process.climb_of(finding) > 0)
}

impl View {
    /// If what is open has gone, the view goes back to where it was listed.
    pub fn set_report(&mut self, report: Report) {
        self.report = report;
        if self.level == Level::Stack && self.finding_position().is_none() {
            self.level = Level::Sites;
        }
        if self.level != Level::Processes && self.process_position().is_none() {
            (self.level, self.search) = (Level::Processes, String::new());
        }
    }

    fn is_found(&self, level: Level, mut texts: impl Iterator<Item = String>) -> bool {
        let search = self.search.to_lowercase();
        self.level != level || search.is_empty() || texts.any(|text| text.to_lowercase().contains(&search))
    }

    fn sort<T>(&self, rows: &mut [T], figures: impl Fn(&T) -> (i64, u64)) {
        match self.order {
            Order::Suspicion => {}
            Order::Growth => rows.sort_by_key(|row| Reverse(figures(row))),
            Order::Size => rows.sort_by_key(|row| Reverse(figures(row).1)),
        }
    }

    pub fn processes(&self) -> Vec<&ProcessReport> {
        let is_found = |process: &&ProcessReport| {
            self.is_found(Level::Processes, std::iter::once_with(|| words::title(process, true)))
        };
        let mut processes: Vec<_> = self.report.processes.iter().filter(is_found).collect();
        self.sort(&mut processes, |process| (process.climb(), process.rss_end_bytes));
        processes
    }

    pub fn process_position(&self) -> Option<usize> {
        self.processes().iter().position(|process| Some(process_key(process)) == self.process)
    }

    /// The state of the chosen process whose sites are listed.
    pub fn holder(&self) -> Option<&ProcessReport> {
        self.process().map(ProcessReport::telling)
    }

    pub fn process(&self) -> Option<&ProcessReport> {
        self.processes().get(self.process_position().unwrap_or(0)).copied()
    }

    pub fn findings(&self) -> Vec<&Finding> {
        let Some(process) = self.holder() else { return Vec::new() };
        let is_found = |finding: &&Finding| {
            let frames = process.sites_of(finding).flat_map(|site| &site.stack);
            let names =
                frames.flat_map(|frame| [Some(&frame.function), frame.file.as_ref(), frame.module.as_ref()]);
            self.is_found(Level::Sites, names.flatten().cloned())
        };
        let mut findings: Vec<_> = process.findings.iter().filter(is_found).collect();
        self.sort(&mut findings, |finding| (process.climb_of(finding), finding.resident_bytes));
        findings
    }

    /// A line stays chosen when it starts or stops growing.
    pub fn finding_position(&self) -> Option<usize> {
        let (process, chosen) = (self.holder()?, self.finding.as_ref()?);
        let keys: Vec<_> = self.findings().iter().map(|finding| finding_key(process, finding)).collect();
        keys.iter()
            .position(|key| key == chosen)
            .or_else(|| keys.iter().position(|key| (&key.0, key.1) == (&chosen.0, chosen.1)))
    }

    pub fn finding(&self) -> Option<&Finding> {
        self.findings().get(self.finding_position().unwrap_or(0)).copied()
    }

    /// Tells whether to go on.
    pub fn press(&mut self, key: KeyEvent) -> bool {
        let page = self.page.max(1) as isize;
        match key.code {
            KeyCode::Char('c' | 'd' | '\\' | '4') if key.modifiers.contains(KeyModifiers::CONTROL) => {
                return false;
            }
            KeyCode::Char(typed) if self.is_typing => self.search.push(typed),
            KeyCode::Backspace if self.is_typing => _ = self.search.pop(),
            KeyCode::Enter if self.is_typing => self.is_typing = false,
            KeyCode::Esc if self.is_typing || !self.search.is_empty() => {
                (self.search, self.is_typing) = Default::default()
            }
            KeyCode::Char('q') => return false,
            KeyCode::Up | KeyCode::Char('k') => self.step(-1),
            KeyCode::Down | KeyCode::Char('j') => self.step(1),
            KeyCode::PageUp => self.step(-page),
            KeyCode::PageDown => self.step(page),
            KeyCode::Home | KeyCode::Char('g') => self.step(isize::MIN),
            KeyCode::End | KeyCode::Char('G') => self.step(isize::MAX),
            KeyCode::Enter | KeyCode::Right | KeyCode::Char('l') => self.descend(),
            KeyCode::Esc | KeyCode::Left | KeyCode::Backspace | KeyCode::Char('h') => {
                self.level = if self.level == Level::Stack { Level::Sites } else { Level::Processes };
                (self.search, self.is_typing) = Default::default();
            }
            KeyCode::Tab | KeyCode::Char('n') => (self.site, self.first_frame) = (self.site + 1, 0),
            KeyCode::Char('f') => (self.is_unfolded, self.first_frame) = (!self.is_unfolded, 0),
            KeyCode::Char('/') => self.is_typing = self.level != Level::Stack,
            KeyCode::Char(' ') => self.is_paused = self.is_live && !self.is_paused,
            KeyCode::Char('s') => {
                self.order = match self.order {
                    Order::Suspicion => Order::Growth,
                    Order::Growth => Order::Size,
                    Order::Size => Order::Suspicion,
                }
            }
            _ => {}
        }
        true
    }

    fn step(&mut self, rows: isize) {
        fn moved<T: Copy>(list: &[T], from: Option<usize>, rows: isize) -> Option<T> {
            list.get(from.unwrap_or(0).saturating_add_signed(rows)).or(list.last()).copied()
        }
        match self.level {
            Level::Processes => {
                self.process = moved(&self.processes(), self.process_position(), rows).map(process_key)
            }
            Level::Sites => {
                let finding = moved(&self.findings(), self.finding_position(), rows);
                self.finding =
                    self.holder().zip(finding).map(|(process, finding)| finding_key(process, finding));
            }
            Level::Stack => self.first_frame = self.first_frame.saturating_add_signed(rows),
        }
    }

    fn descend(&mut self) {
        self.step(0);
        match self.level {
            Level::Processes if self.process.is_some() => (self.level, self.finding) = (Level::Sites, None),
            Level::Sites if self.finding.is_some() => {
                (self.level, self.site, self.first_frame) = (Level::Stack, 0, 0)
            }
            _ => return,
        }
        (self.search, self.is_typing) = Default::default();
    }
}
