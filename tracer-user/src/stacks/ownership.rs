//! Tells the user's own code from a library's and a runtime's.

use std::path::Path;

use super::symbols::short;
use super::{Frame, Module};

const SYSTEM_DIRECTORIES: [&str; 9] = [
    "/lib/",
    "/lib64/",
    "/usr/lib",
    "/usr/local/lib",
    "/usr/include/",
    "/usr/share/",
    "/rustc/",
    "/nix/store/",
    "/cvmfs/",
];
const PACKAGE_DIRECTORIES: [&str; 8] = [
    "/site-packages/",
    "/dist-packages/",
    "/lib-dynload/",
    "/node_modules/",
    "/.cargo/registry/",
    "/include/c++/",
    "/.julia/artifacts/",
    "/.julia/compiled/",
];
/// A file that marks an installation, and how many folders above a module it may be.
const MARKS: [(&str, usize); 5] =
    [("conda-meta", 4), (".spack", 3), ("easybuild", 3), ("libjava.so", 2), ("libjulia.so", 2)];
/// The starts of file names.
const RUNTIME_MODULES: [&str; 18] = [
    "libc.so",
    "libc-",
    "ld-linux",
    "ld-musl",
    "libstdc++",
    "libc++",
    "libgcc_s",
    "libpthread",
    "libjemalloc",
    "libtcmalloc",
    "libmimalloc",
    "libpython3",
    "python3",
    "libjvm.",
    "libjli.",
    "libjulia",
    "libnode.",
    "libcoreclr.",
];
const RUNTIME_PROGRAMS: [&str; 5] = ["python", "java", "julia", "node", "dotnet"];
/// Functions that only pass a request on, wherever they are linked.
const WRAPPERS: [&str; 9] =
    ["operator new", "std::", "__gnu_cxx::", "alloc::", "<alloc::", "core::", "<core::", "__rust", "__rdl_"];
const WRAPPER_NAMES: [&str; 5] = ["xmalloc", "xcalloc", "xrealloc", "xstrdup", "_start"];

const JAVA_PLATFORM: [&str; 7] = ["java.", "javax.", "jdk.", "sun.", "com.sun.", "kotlin.", "scala."];
/// A class does not tell whose it is. These make much native memory on behalf of others.
const JAVA_LIBRARIES: [&str; 14] = [
    "ai.djl.",
    "ch.qos.",
    "com.fasterxml.",
    "com.github.luben.",
    "com.google.",
    "io.grpc.",
    "io.netty.",
    "jakarta.",
    "org.apache.",
    "org.bytedeco.",
    "org.eclipse.",
    "org.rocksdb.",
    "org.springframework.",
    "org.xerial.",
];

/// Frames of these have its name as their module, and no module directory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Language {
    Python,
    Java,
    Julia,
    /// Whatever a perf map or a jitdump names.
    Jit,
}

impl Language {
    const NAMES: [(Self, &str); 4] =
        [(Self::Python, "python"), (Self::Java, "java"), (Self::Julia, "julia"), (Self::Jit, "jit")];

    pub fn of(frame: &Frame) -> Option<Self> {
        let module = frame.module.as_deref().filter(|_| frame.module_directory.is_none())?;
        Self::NAMES.iter().find(|(_, name)| *name == module).map(|row| row.0)
    }

    pub fn frame(self, function: String, file: Option<String>, line: Option<u32>) -> Frame {
        let module = Self::NAMES.iter().find(|(language, _)| *language == self).map(|row| row.1.into());
        Frame {
            function: short(&function),
            file: file.as_deref().map(short),
            line,
            module,
            ..Frame::default()
        }
    }

    /// Whether a frame is in the library that comes with the language, or in code that it generates.
    fn is_standard(self, frame: &Frame) -> bool {
        let Some(file) = frame.file.as_deref() else { return true };
        match self {
            Self::Python if file.starts_with('<') => {
                file.starts_with("<frozen") || (file == "<string>" && frame.function.starts_with("__"))
            }
            Self::Python => {
                ["/lib/python3", "/lib64/python3"].iter().any(|part| file.contains(part))
                    && !is_packaged(file)
            }
            Self::Java => JAVA_PLATFORM.iter().any(|start| frame.function.starts_with(start)),
            // Julia gives the files of Base by their names alone, and all others in full.
            Self::Julia => {
                (file.ends_with(".jl") && !file.starts_with('/'))
                    || ["/share/julia/", "/stdlib/"].iter().any(|part| file.contains(part))
            }
            Self::Jit => file.starts_with("node:"),
        }
    }
}

fn is_packaged(path: &str) -> bool {
    PACKAGE_DIRECTORIES.iter().any(|part| path.contains(part))
}

fn is_system_path(path: &Option<String>) -> bool {
    path.as_ref().is_some_and(|path| {
        let path = format!("{path}/");
        SYSTEM_DIRECTORIES.iter().any(|start| path.starts_with(start)) || is_packaged(&path)
    })
}

/// Whether a module came with a conda or Spack environment, a JDK or Julia.
pub fn is_installed(module: &Module) -> bool {
    let is_marked = |(mark, levels): &(&str, usize)| {
        let mut folders =
            module.path.ancestors().skip(1).take(*levels).filter(|folder| *folder != Path::new("/"));
        folders.any(|folder| module.root.locate(&folder.join(mark)).is_ok())
    };
    MARKS.iter().any(is_marked)
}

/// Whether a frame is in a language's runtime or its standard library, or in an allocator.
pub fn is_in_runtime(frame: &Frame) -> bool {
    if let Some(language) = Language::of(frame) {
        return language.is_standard(frame);
    }
    let is_runtime = |module: &String| {
        RUNTIME_MODULES.iter().any(|start| module.starts_with(start))
            || RUNTIME_PROGRAMS.contains(&module.as_str())
    };
    frame.module.as_ref().is_some_and(is_runtime)
        || WRAPPERS.iter().any(|start| frame.function.starts_with(start))
        || WRAPPER_NAMES.contains(&frame.function.as_str())
}

/// Whether a frame is in a runtime, or in the system's libraries, headers or installed packages.
pub fn is_in_library(frame: &Frame) -> bool {
    let is_third_party = match Language::of(frame) {
        Some(Language::Java) => JAVA_LIBRARIES.iter().any(|start| frame.function.starts_with(start)),
        // A package lies in packages/Name/Slug, and a slug has five characters.
        Some(Language::Julia) => frame
            .file
            .as_ref()
            .and_then(|file| file.split_once("/packages/"))
            .is_some_and(|(_, inside)| inside.split('/').nth(1).is_some_and(|slug| slug.len() == 5)),
        _ => false,
    };
    frame.installed
        || is_third_party
        || frame.module.is_none()
        || is_in_runtime(frame)
        || is_system_path(&frame.file)
        || is_system_path(&frame.module_directory)
}
