//! Keeps track of the code that one process has mapped.

use std::cell::OnceCell;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::modules::{Binary, Modules};
use crate::host::{Mapping, Process, Root, TargetFile, with_inode};
use crate::ids::{Address, FileOffset, Pid, Span, length};
use crate::stacks::{CodeMap, Module, Placed};

/// JIT code belongs to no module, and must not have the mappings read for every new address.
const REREAD_PAUSE: Duration = Duration::from_secs(1);

/// A file as a probe names it.
pub struct NamedFile {
    pub path: PathBuf,
    pub inode: u64,
    pub is_in_memory: bool,
}

#[derive(Clone)]
pub struct Code {
    pub pid: Pid,
    /// A time at which the process is known to have had its pid.
    seen_ns: u64,
    pub root: Arc<Root>,
    pub map: CodeMap,
    /// Every module that defines `malloc`. A wrapper and what it wraps are both probed, and nested calls count once.
    pub allocators: Vec<Arc<Binary>>,
    /// Every module that has a language runtime.
    pub runtimes: Vec<(Arc<Binary>, Placed)>,
    pub has_go: bool,
    loader: Option<Arc<Module>>,
    last_miss: Option<Instant>,
    uses_shadow_stack: OnceCell<bool>,
}

/// Whose code a stack runs through.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Route {
    #[default]
    Program,
    /// With how many of its innermost frames are the allocator's.
    Allocator(usize),
    /// It ends with at least three frames in a library that has an allocator.
    AllocatorLibrary,
    /// It is all in the dynamic loader, which is starting the program.
    Loader,
    /// A runtime's own module made the call, directly or through the C library. It is counted among `runtimes`.
    Runtime(usize),
}

impl Code {
    pub fn new(pid: Pid, seen_ns: u64, root: Arc<Root>) -> Self {
        Self {
            pid,
            seen_ns,
            root,
            map: CodeMap::default(),
            allocators: Vec::new(),
            runtimes: Vec::new(),
            has_go: false,
            loader: None,
            last_miss: None,
            uses_shadow_stack: OnceCell::new(),
        }
    }

    pub fn forked(&self, pid: Pid, seen_ns: u64) -> Self {
        Self { pid, seen_ns, ..self.clone() }
    }

    /// Records can be handled after their process has ended, and another has been given its pid.
    pub fn process(&self) -> Option<Process> {
        Process::find(self.pid).filter(|process| process.existed_at(Duration::from_nanos(self.seen_ns)))
    }

    /// It is settled as the program starts.
    pub fn uses_shadow_stack(&self) -> bool {
        *self
            .uses_shadow_stack
            .get_or_init(|| self.process().is_some_and(|process| process.uses_shadow_stack()))
    }

    /// The inode of the file that has glibc's allocator, if no other can be serving the process.
    pub fn glibc_inode(&self) -> Option<u64> {
        if let [only] = &self.allocators[..] {
            only.allocator.as_ref()?.is_glibc.then_some(only.inode?)
        } else {
            None
        }
    }

    fn place(&mut self, span: Span, binary: &Arc<Binary>, start: u64) {
        self.map.insert(span.clone(), Arc::clone(&binary.module), start);

        self.has_go |= binary.is_go;
        if binary.runtime.is_some() && !self.runtimes.iter().any(|(known, _)| Arc::ptr_eq(known, binary)) {
            let placed =
                Placed { module: Arc::clone(&binary.module), bias: span.start.0.wrapping_sub(start) };
            self.runtimes.push((Arc::clone(binary), placed));
        }
        if binary.allocator.is_some() && !self.allocators.iter().any(|known| Arc::ptr_eq(known, binary)) {
            self.allocators.push(Arc::clone(binary));
        }
    }

    /// After a chroot, the kernel's path for a file still starts at the tracer's root.
    fn open(&self, file: &NamedFile) -> Option<TargetFile> {
        let under = |root: &Root| with_inode(root.open(&file.path), file.inode);
        under(&self.root).or_else(|| under(&Root::own().ok()?))
    }

    /// An executable mapping of a file.
    pub fn add(&mut self, modules: &mut Modules, span: Span, offset: FileOffset, file: &NamedFile) {
        let opened = self.process().and_then(|process| process.mapped_file(&span, file.inode));
        let opened = opened.or_else(|| self.open(file));
        if let Some(binary) = opened.and_then(|opened| modules.open(opened, &file.path, &self.root))
            && let Some(start) = binary.module.code_address(offset, length(&span))
        {
            self.place(span, &binary, start);
        }
    }

    /// Adds what procfs shows and no record has told of.
    pub fn reread(&mut self, modules: &mut Modules) {
        let Some(process) = self.process() else { return };
        let mappings = process.mappings().unwrap_or_default();
        for Mapping { span, offset, inode, path, .. } in
            mappings.iter().filter(|found| found.is_executable).cloned()
        {
            if self.map.find(span.start).is_some() {
                continue;
            }
            if inode != 0 {
                self.add(modules, span, offset, &NamedFile { path, inode, is_in_memory: false });
            } else if path.as_os_str() == "[vdso]"
                && let Some(vdso) = modules.vdso(&self.root)
            {
                self.place(span, &vdso, 0);
            }
        }
        let loader = process
            .loader_address()
            .and_then(|base| mappings.iter().find(|found| found.span.start.0 == base));
        let code = loader.and_then(|loader| {
            mappings.iter().find(|found| found.inode == loader.inode && found.is_executable)
        });
        if let Some((module, _)) = code.and_then(|code| self.map.find(code.span.start)) {
            self.loader = Some(Arc::clone(module));
        }
    }

    /// The program and its loader, which the kernel maps without a system call.
    pub fn add_program(
        &mut self,
        modules: &mut Modules,
        file: &NamedFile,
        code_start: u64,
        entry: u64,
    ) -> Option<()> {
        let running = || with_inode(self.process()?.program(), file.inode);
        let opened = self.open(file).or_else(running)?;
        let program = modules.open(opened, &file.path, &self.root)?;
        let code = program.module.code()?;
        self.place(Address(code_start).span(code.end - code.start), &program, code.start);

        let path = program.module.interpreter()?;
        let loader = modules.open(self.root.open(&path).ok()?, &path, &self.root)?;
        let code = loader.module.code()?;
        let start = entry.wrapping_sub(loader.module.entry).wrapping_add(code.start);
        self.place(Address(start).span(code.end - code.start), &loader, code.start);
        self.loader = Some(Arc::clone(&loader.module));
        Some(())
    }

    /// For an address that no known module has.
    pub fn look_again(&mut self, modules: &mut Modules) {
        if self.last_miss.is_none_or(|time| time.elapsed() > REREAD_PAUSE) {
            self.reread(modules);
            self.last_miss = Some(Instant::now());
        }
    }

    pub fn route(&self, frames: &[u64]) -> Route {
        let places = || frames.iter().map(|pc| self.map.find(Address(*pc)));
        let allocator = |module| self.allocators.iter().find(|binary| Arc::ptr_eq(&binary.module, module));
        let is_entry_point = |(module, address)| {
            allocator(module).is_some_and(|binary| {
                binary.allocator.iter().flat_map(|found| &found.code).any(|part| part.contains(&address))
            })
        };
        let is_loader = |(module, _)| self.loader.as_ref().is_some_and(|loader| Arc::ptr_eq(loader, module));
        let in_library = places().map_while(|place| allocator(place?.0)).count();
        if let Some(entry) = places().rposition(|place| place.is_some_and(is_entry_point)) {
            Route::Allocator(entry + 1)
        } else if !frames.is_empty() && places().all(|place| place.is_some_and(is_loader)) {
            Route::Loader
        } else if (3..frames.len()).contains(&in_library) {
            Route::AllocatorLibrary
        } else {
            let runtime =
                |module| self.runtimes.iter().position(|(binary, _)| Arc::ptr_eq(&binary.module, module));
            places().take(2).find_map(|place| runtime(place?.0)).map_or(Route::Program, Route::Runtime)
        }
    }
}
