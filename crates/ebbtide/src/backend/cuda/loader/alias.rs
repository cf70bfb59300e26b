//! Gives a loaded library a second name.
//!
//! cudarc asks for `libnccl.so`, and pip ships only `libnccl.so.2`. The system's loader matches a
//! name against the SONAME of everything already loaded, and looks symbols up through
//! dependencies. So an empty library that has the wanted name and depends on the real one stands
//! in for the missing link. It is built here, in memory, so that nothing needs a compiler or a
//! writable folder.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{MemfdFlags, memfd_create};

use super::Handle;

const MACHINE: u16 = if cfg!(target_arch = "aarch64") { libc::EM_AARCH64 } else { libc::EM_X86_64 };

const DT_NULL: u64 = 0;
const DT_NEEDED: u64 = 1;
const DT_HASH: u64 = 4;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_STRSZ: u64 = 10;
const DT_SYMENT: u64 = 11;
const DT_SONAME: u64 = 14;

/// Makes the loader answer a request for `name` with the symbols of `target`.
pub(super) fn load(name: &str, target: &Path) -> Result<(), String> {
    let file = in_memory(&image(name, target)).map_err(|error| error.to_string())?;
    Handle::open(format!("/proc/self/fd/{}", file.as_raw_fd()), libc::RTLD_LAZY)?;
    // The loader remembers the path, so the descriptor's number must never name another file.
    std::mem::forget(file);
    Ok(())
}

fn in_memory(contents: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create(c"ebbtide-alias", MemfdFlags::CLOEXEC)?);
    file.write_all(contents)?;
    Ok(file)
}

/// A 64-bit little-endian ELF file: header, segments, dynamic section, hash, symbols, strings.
fn image(name: &str, target: &Path) -> Vec<u8> {
    const HEADER: u16 = 64;
    const SEGMENT: u16 = 56;
    const SEGMENTS: u16 = 3;
    const SYMBOL: u64 = 24;
    const DYNAMIC_AT: u64 = (HEADER + SEGMENTS * SEGMENT) as u64;
    const HASH_AT: u64 = DYNAMIC_AT + 8 * 16;
    const SYMBOLS_AT: u64 = HASH_AT + 16;
    const STRINGS_AT: u64 = SYMBOLS_AT + SYMBOL;

    let strings = [b"", name.as_bytes(), target.as_os_str().as_bytes(), b""].join(&0);
    let dynamic: [[u64; 2]; 8] = [
        [DT_SONAME, 1],
        [DT_NEEDED, name.len() as u64 + 2],
        [DT_HASH, HASH_AT],
        [DT_SYMTAB, SYMBOLS_AT],
        [DT_SYMENT, SYMBOL],
        [DT_STRTAB, STRINGS_AT],
        [DT_STRSZ, strings.len() as u64],
        [DT_NULL, 0],
    ];
    let segments: [_; SEGMENTS as usize] = [
        (libc::PT_LOAD, 0, STRINGS_AT + strings.len() as u64, 1 << 16),
        (libc::PT_DYNAMIC, DYNAMIC_AT, HASH_AT - DYNAMIC_AT, 8),
        // Without this one the loader would make every thread's stack executable.
        (libc::PT_GNU_STACK, 0, 0, 16),
    ];

    let mut image = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    put(&mut image, &[libc::ET_DYN, MACHINE]);
    put(&mut image, &[libc::EV_CURRENT]);
    put(&mut image, &[0, u64::from(HEADER), 0]); // entry point, segment table, section table
    put(&mut image, &[0u32]); // flags
    put(&mut image, &[HEADER, SEGMENT, SEGMENTS, 0, 0, 0]);
    for (kind, at, bytes, alignment) in segments {
        put(&mut image, &[kind, libc::PF_R | libc::PF_W]);
        put(&mut image, &[at, at, at, bytes, bytes, alignment]);
    }
    put(&mut image, &dynamic);
    put(&mut image, &[1u32, 1, 0, 0]); // one bucket and one chain, both empty
    put(&mut image, &[0u8; SYMBOL as usize]);
    put(&mut image, &strings);
    image
}

fn put<T: bytemuck::Pod>(image: &mut Vec<u8>, fields: &[T]) {
    image.extend_from_slice(bytemuck::cast_slice(fields));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_alias_answers_to_its_name_with_its_targets_symbols() {
        for (name, file, function) in [
            ("libebbtide-maths.so", "libm.so.6", c"cos"),
            ("libebbtide-c.so", "libc.so.6", c"qsort"),
        ] {
            let real = Handle::open(file, libc::RTLD_LAZY).unwrap();
            assert!(Handle::open(name, libc::RTLD_LAZY).is_err());
            load(name, &real.file_of(function).unwrap()).unwrap();
            let alias = Handle::open(name, libc::RTLD_LAZY).unwrap();
            assert_eq!(alias.address(function), real.address(function));
            assert!(alias.address(c"no_such_function").is_none());
        }
    }
}
