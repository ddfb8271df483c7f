//! Everything in the collector that depends on the CPU. The probes' share is `tracer_ebpf::arch`.

pub mod cfi;
pub mod epilogue;
pub mod flow;
pub mod last_branch;
pub mod object;
pub mod prologue;

use iced_x86::{Code, Instruction, InstructionInfoFactory, OpAccess, OpKind, Register};

pub const ELF_MACHINE: u16 = ::object::elf::EM_X86_64;
/// What a probe or a debugger puts in place of an instruction's first byte.
pub const BREAKPOINT: u8 = 0xcc;
/// The relocation for an IFUNC.
pub const INDIRECT_RELOCATION: u32 = ::object::elf::R_X86_64_IRELATIVE;

/// Whether a thread that is stopped at a system call is setting its thread pointer. glibc's loader does that
/// once it has mapped the libraries, and before any of their code runs. musl's does it first of all.
pub fn sets_thread_pointer(registers: &libc::user_regs_struct) -> bool {
    const ARCH_SET_FS: u64 = 0x1002;
    registers.orig_rax == libc::SYS_arch_prctl as u64 && registers.rdi == ARCH_SET_FS
}

/// Has a thread that is stopped under ptrace stop again at `address`, by a debug register and with no change to its
/// memory. `None` clears that.
pub fn stop_at(thread: nix::unistd::Pid, address: Option<u64>) -> nix::Result<()> {
    let set = |register: usize, value: u64| {
        let offset = std::mem::offset_of!(libc::user, u_debugreg) + register * size_of::<u64>();
        nix::sys::ptrace::write_user(thread, offset as _, value as _)
    };
    address.map_or(Ok(()), |address| set(0, address)).and_then(|()| set(7, address.is_some().into()))
}

pub fn instruction_pointer(registers: &libc::user_regs_struct) -> u64 {
    registers.rip
}

/// In the order of `pt_regs`.
const REGISTERS: [Register; 15] = {
    use Register::*;
    [R15, R14, R13, R12, RBP, RBX, R11, R10, R9, R8, RAX, RCX, RDX, RSI, RDI]
};

/// If an instruction only copies one whole register to another, the source.
fn copied_register(instruction: &Instruction) -> Option<Register> {
    let is_copy = matches!(instruction.code(), Code::Mov_rm64_r64 | Code::Mov_r64_rm64)
        && (instruction.op0_kind(), instruction.op1_kind()) == (OpKind::Register, OpKind::Register);
    is_copy.then(|| instruction.op1_register())
}

/// Whether an instruction may change any part of a 64-bit register.
fn writes(instruction: &Instruction, register: Register) -> bool {
    InstructionInfoFactory::new().info(instruction).used_registers().iter().any(|used| {
        used.register().full_register() == register
            && !matches!(used.access(), OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess)
    })
}

/// Starts with an instruction that the kernel emulates, and does nothing. A probe on it shows what a trap costs.
#[unsafe(naked)]
pub extern "C" fn emulated_function() {
    std::arch::naked_asm!("push rbx", "pop rbx", "ret")
}

/// The same for an instruction that the kernel single-steps.
#[unsafe(naked)]
pub extern "C" fn stepped_function() {
    std::arch::naked_asm!("ret")
}
