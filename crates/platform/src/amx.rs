//! The system's leave to use Intel's AMX.

/// Asks for AMX for every thread of this process, and returns whether it may be used. Linux ends a process that uses it
/// without asking. It refuses if a thread's signal stack is too small for the registers.
#[cfg(target_os = "linux")]
#[expect(unsafe_code, reason = "libc has no wrapper for this system call")]
pub fn request_amx() -> bool {
    const ARCH_REQ_XCOMP_PERM: libc::c_ulong = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_ulong = 18;
    // SAFETY: this request takes no pointer.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
}

/// Other systems need no asking.
#[cfg(not(target_os = "linux"))]
pub fn request_amx() -> bool {
    true
}
