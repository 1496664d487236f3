//! Works out what the instruction at a site is about to touch. The C runtime is not recorded, so
//! for a call into it that comes from the function's name and its arguments.

use std::ops::Range;

use super::site::Location;
use super::trace::{Deed, Home, Omission, Touch};
use crate::arch::{self, Reference, Registers, Split};
use crate::elf::{Mapped, Purpose};
use crate::space::AddressSpace;
use crate::supervise::python::GIL_REQUESTS;

/// No pointer is this small, so such an argument is a number.
const LOWEST_ADDRESS: u64 = 1 << 16;
const WORD: u64 = 8;
const LONGEST_STRING: usize = 4096;
/// A length beyond this stands for "no limit".
const LONGEST_FILL: u64 = 1 << 30;
const REGISTER_ARGUMENTS: usize = 6;

/// What a function of the C runtime does with its arguments.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Effect {
    Nothing,
    /// Gives the processor away for a while.
    Pause,
    /// Does this to what its first argument points at.
    First(Deed),
    /// Starts a thread, and stores its handle where the first argument points.
    Start,
    /// Also uses the mutex in its second argument.
    WaitOnCondition,
    Once,
    Copy,
    CopyString,
    /// Writes at most as many bytes as one argument says, where another points.
    Fill {
        target: usize,
        length: usize,
    },
    /// Reads as many bytes as one argument says, where another points.
    Drain {
        source: usize,
        length: usize,
    },
    Compare,
    /// Reads the strings in this many of its first arguments.
    ReadStrings(usize),
    /// Does this to the items in its first argument. The next two give their size and number.
    Items(Deed),
    Allocate,
    Free,
    Unmap,
    ChangeEnvironment,
    UseLoader,
    /// Keeps state of its own between calls, or returns a pointer to some.
    KeepState,
    /// May do anything with what its arguments point at.
    Unknown,
}

impl Effect {
    /// Whether the touches show all that such a function does which other threads could tell.
    fn is_known_in_full(self) -> bool {
        use Effect::*;
        matches!(
            self,
            Nothing
                | Pause
                | First(Deed::Synchronise)
                | WaitOnCondition
                | Once
                | Copy
                | CopyString
                | Compare
                | Allocate
                | Free
        )
    }
}

fn effect_of(name: &str) -> Option<Effect> {
    const LOCKS: [&str; 9] = [
        "pthread_mutex_",
        "pthread_rwlock_",
        "pthread_spin_",
        "pthread_cond_",
        "pthread_barrier_",
        "sem_",
        "mtx_",
        "cnd_",
        "__cxa_guard_",
    ];
    let name = name
        .strip_prefix("__")
        .and_then(|name| name.strip_suffix("_chk"))
        .unwrap_or(name);
    let is_lock = LOCKS.iter().any(|family| name.starts_with(family));
    Some(match name {
        _ if is_lock && (name.ends_with("_init") || name.ends_with("_destroy")) => {
            Effect::First(Deed::Write)
        }
        _ if name.starts_with("pthread_cond_") && name.ends_with("wait") => Effect::WaitOnCondition,
        _ if is_lock => Effect::First(Deed::Synchronise),
        "pthread_once" | "call_once" => Effect::Once,
        "pthread_join" | "thrd_join" => Effect::First(Deed::Join),
        "pthread_create" | "thrd_create" => Effect::Start,
        "sched_yield" | "usleep" | "nanosleep" | "clock_nanosleep" | "sleep" => Effect::Pause,
        "memcpy" | "memmove" | "mempcpy" | "strncpy" => Effect::Copy,
        "strcpy" | "stpcpy" => Effect::CopyString,
        "memset" => Effect::Fill {
            target: 0,
            length: 2,
        },
        "snprintf" | "vsnprintf" | "fgets" | "strftime" | "getcwd" => Effect::Fill {
            target: 0,
            length: 1,
        },
        "read" | "pread" | "pread64" | "recv" | "readlink" => Effect::Fill {
            target: 1,
            length: 2,
        },
        "write" | "pwrite" | "pwrite64" | "send" => Effect::Drain {
            source: 1,
            length: 2,
        },
        "memchr" | "memrchr" => Effect::Drain {
            source: 0,
            length: 2,
        },
        "memcmp" | "bcmp" => Effect::Compare,
        "fwrite" => Effect::Items(Deed::Read),
        "fread" | "qsort" | "qsort_r" => Effect::Items(Deed::Write),
        "strcmp" | "strncmp" | "strcasecmp" | "strstr" | "strspn" | "strcspn" => {
            Effect::ReadStrings(2)
        }
        "strlen" | "strnlen" | "strchr" | "strrchr" | "strdup" | "strndup" | "atoi" | "strtol"
        | "strtoul" | "open" | "open64" | "fopen" | "fopen64" | "stat" | "stat64" | "access"
        | "opendir" | "puts" | "printf" => Effect::ReadStrings(1),
        "malloc" | "calloc" | "_Znwm" | "_Znam" | "mmap" | "mmap64" => Effect::Allocate,
        "free" | "realloc" | "_ZdlPv" | "_ZdlPvm" | "_ZdaPv" | "_ZdaPvm" => Effect::Free,
        "munmap" => Effect::Unmap,
        "setenv" | "putenv" | "unsetenv" | "clearenv" => Effect::ChangeEnvironment,
        "dlopen" | "dlmopen" | "dlclose" | "dlsym" | "dlvsym" | "dladdr" => Effect::UseLoader,
        "strtok" | "gmtime" | "localtime" | "ctime" | "asctime" | "getpwnam" | "getpwuid"
        | "getgrnam" | "getgrgid" | "getlogin" | "gethostbyname" | "gethostbyaddr"
        | "setlocale" | "localeconv" | "getopt" | "getopt_long" | "ttyname" | "tmpnam"
        | "getmntent" | "hsearch" | "srand" | "rand" | "srand48" | "drand48" | "lrand48" => {
            Effect::KeepState
        }
        // The recorder looks into `getenv` itself, and the others have no pointer to shared data.
        "getenv"
        | "secure_getenv"
        | "__errno_location"
        | "__tls_get_addr"
        | "pthread_self"
        | "getpid"
        | "gettid"
        | "fork"
        | "exit"
        | "_exit"
        | "pthread_exit"
        | "pthread_detach"
        | "__assert_fail"
        | "geteuid"
        | "getuid"
        | "dlerror"
        | "abort"
        | "__ctype_b_loc"
        | "__ctype_tolower_loc"
        | "__ctype_toupper_loc" => Effect::Nothing,
        _ => return None,
    })
}

pub(super) fn starts_or_joins(function: &str) -> bool {
    matches!(
        effect_of(function),
        Some(Effect::Start | Effect::First(Deed::Join))
    )
}

/// What is to be learned when a call returns.
pub enum OnReturn {
    /// Where a block of this size is.
    Block(u64),
    /// That what this guards has been done.
    Once(Touch),
}

/// Where a call leads that leaves its library.
#[derive(Clone, Copy)]
pub enum Callee {
    At(u64),
    /// The loader may have yet to fill in the slot at this address.
    Behind(u64),
    Kernel,
}

#[derive(Default)]
pub struct SiteTouches {
    pub call: Option<&'static str>,
    pub touches: Vec<Touch>,
    /// With the address to which the call will return.
    pub on_return: Option<(u64, OnReturn)>,
    /// It changes memory without `lock`.
    pub can_be_split: bool,
    /// It only goes to a fixed place in its own library.
    pub is_plain_call: bool,
    /// It calls code that may change what no touch shows.
    pub is_opaque: bool,
    /// Unless the touches show all that it does.
    pub callee: Option<Callee>,
    pub reads_code: bool,
    pub omission: Option<(Mapped, Omission)>,
}

struct TouchContext<'a> {
    space: &'a AddressSpace,
    registers: &'a Registers,
    touched: SiteTouches,
}

/// `library` has the instruction at the thread's pc.
pub fn look(space: &AddressSpace, library: Mapped, registers: &Registers) -> SiteTouches {
    let mut context = TouchContext {
        space,
        registers,
        touched: SiteTouches::default(),
    };
    let code = library.module.code_at(registers.pc() - library.bias);
    let operands = registers.operands(code, |address| space.memory.word(address));
    let is_direct = matches!(arch::first_reference(code, 0), Some(Reference::Branch(_)));
    for operand in operands.memory {
        let deed = match (operand.reads, operand.writes) {
            (true, true) => Deed::Update,
            (false, true) => Deed::Write,
            (_, false) => Deed::Read,
        };
        context.touch(operand.address, operand.length, deed);
    }
    context.touched.can_be_split =
        context.touched.touches.len() == 1 && Split::of(code, registers).is_some();
    context.touched.is_plain_call = is_direct;
    if let Some(branch) = operands.branch {
        context.follow(library, branch);
    } else if code.starts_with(&arch::SYSTEM_CALL) {
        context.touched.callee = Some(Callee::Kernel);
    }
    context.touched
}

/// Only libc and programs have an `environ`, and listing a large library's exports takes long.
fn is_environment(mapped: Mapped, address: u64) -> bool {
    let module = mapped.module;
    (module.is_libc() || module.is_program()) && mapped.export("environ") == Some(address)
}

/// Where `environ` is. A program that uses it has the one copy that counts.
fn environ(space: &AddressSpace) -> Option<u64> {
    let modules = space.modules().iter();
    let programs = modules.clone().filter(|mapped| mapped.module.is_program());
    let mut owners = programs.chain(modules.filter(|mapped| mapped.module.is_libc()));
    owners.find_map(|mapped| mapped.export("environ"))
}

/// The addresses of the list of variables, with the null that ends it.
pub fn variable_list(space: &AddressSpace) -> Option<Range<u64>> {
    const MOST_VARIABLES: usize = 4096;
    let list = space.memory.word(environ(space)?)?;
    let bytes = space.memory.read(list, MOST_VARIABLES * WORD as usize);
    let bytes = bytes.unwrap_or_default();
    let entries = bytes.as_chunks::<8>().0.iter();
    let count = entries.take_while(|entry| **entry != [0; 8]).count() as u64;
    Some(list..list + (count + 1) * WORD)
}

impl TouchContext<'_> {
    fn touch(&mut self, address: u64, length: u64, deed: Deed) {
        if address < LOWEST_ADDRESS || length == 0 {
            return;
        }
        let home = match self.space.module_at(address) {
            None => Home::Elsewhere,
            Some(mapped) if is_environment(mapped, address) => Home::Environment,
            Some(Mapped { module, bias }) if module.is_writable(address - bias) => {
                Home::Global(Location {
                    module,
                    offset: address - bias,
                })
            }
            Some(Mapped { module, bias }) => {
                let is_code = !module.code_at(address - bias).is_empty();
                self.touched.reads_code |= is_code && deed == Deed::Read;
                return;
            }
        };
        self.push(address, length, deed, home);
    }

    fn push(&mut self, address: u64, length: u64, deed: Deed, home: Home) {
        self.touched.touches.push(Touch {
            addresses: address..address.saturating_add(length),
            deed,
            home,
        });
    }

    fn follow(&mut self, library: Mapped, branch: arch::CodeBranch) {
        let target = branch.target;
        let own = target.wrapping_sub(library.bias);
        let slot = arch::stub_slot(library.module.code_at(own), own)
            .or(branch.slot.map(|slot| slot.wrapping_sub(library.bias)));
        let import = slot.and_then(|slot| library.module.links().imports.get(&slot));
        self.touched.is_opaque = import.is_some() || !library.contains(target);
        self.touched.is_plain_call &= import.is_none();
        self.touched.callee = match slot.filter(|_| import.is_some()) {
            Some(slot) => Some(Callee::Behind(library.bias + slot)),
            None => (!library.contains(target)).then_some(Callee::At(target)),
        };
        match (import, self.space.module_at(target)) {
            (Some(name), _) => self.call(name, branch.returns_to),
            (None, None) => self.touched.omission = Some((library, Omission::GeneratedCode)),
            (None, Some(callee)) if callee.module.is_infrastructure() => {
                // A function that is called twice may have its address kept in a register.
                let mut names = library.module.links().imports.values();
                if let Some(name) = names.find(|name| callee.export(name) == Some(target)) {
                    self.call(name, branch.returns_to);
                }
            }
            (None, Some(callee)) => {
                let offset = target - callee.bias;
                let is_listed = callee.module.function_at(offset).is_some_and(|function| {
                    function.is_delimited
                        || callee
                            .module
                            .body_around(offset)
                            .is_some_and(|body| body.contains(offset))
                });
                if !is_listed && slot.is_none() && callee.module.purpose() != Purpose::Interpreter {
                    self.touched.omission = Some((callee, Omission::UnlistedCode));
                }
            }
        }
    }

    fn call(&mut self, name: &'static str, returns_to: Option<u64>) {
        let effect = match effect_of(name) {
            Some(effect) => effect,
            None if self.space.c_functions(name).next().is_some() => Effect::Unknown,
            None => {
                self.touched.call = GIL_REQUESTS.contains(&name).then_some(name);
                return;
            }
        };
        self.touched.call = Some(name);
        self.touched.callee.take_if(|_| effect.is_known_in_full());
        self.touched.is_opaque = !matches!(
            effect,
            Effect::Pause | Effect::Once | Effect::First(Deed::Synchronise)
        );
        let [first, second, third] = [0, 1, 2].map(|index| self.registers.argument(index));
        match effect {
            Effect::Nothing | Effect::Pause => {}
            Effect::Once => {
                self.touch(first, 1, Deed::Synchronise);
                let guard = self.touched.touches.last().cloned();
                self.touched.on_return = returns_to.zip(guard.map(OnReturn::Once));
            }
            Effect::First(deed) => self.touch(first, 1, deed),
            Effect::Start => self.touch(first, 1, Deed::Write),
            Effect::WaitOnCondition => {
                self.touch(first, 1, Deed::Synchronise);
                self.touch(second, 1, Deed::Synchronise);
            }
            Effect::Copy => {
                self.touch(first, third, Deed::Write);
                self.touch(second, third, Deed::Read);
            }
            Effect::CopyString => {
                let length = self.string_length(second);
                self.touch(first, length, Deed::Write);
                self.touch(second, length, Deed::Read);
            }
            Effect::Fill { target, length } => {
                let [start, length] = [target, length].map(|index| self.registers.argument(index));
                self.touch(start, length.min(LONGEST_FILL), Deed::Write);
                if name != "memset" {
                    self.pass_arguments();
                }
            }
            Effect::Compare => {
                self.touch(first, third.min(LONGEST_FILL), Deed::Read);
                self.touch(second, third.min(LONGEST_FILL), Deed::Read);
            }
            Effect::Drain { source, length } => {
                let [start, length] = [source, length].map(|index| self.registers.argument(index));
                self.touch(start, length.min(LONGEST_FILL), Deed::Read);
            }
            Effect::ReadStrings(count) => {
                for &text in &[first, second][..count] {
                    self.touch(text, self.string_length(text), Deed::Read);
                }
            }
            Effect::Items(deed) => {
                self.touch(first, second.saturating_mul(third).min(LONGEST_FILL), deed)
            }
            Effect::Allocate => {
                let size = match name {
                    "calloc" => first.saturating_mul(second),
                    "mmap" | "mmap64" => second,
                    _ => first,
                };
                self.touched.on_return = returns_to.map(|address| (address, OnReturn::Block(size)));
            }
            Effect::Free => self.touch(first, self.block_size(first), Deed::Release),
            Effect::Unmap => self.touch(first, second, Deed::Release),
            Effect::ChangeEnvironment => self.change_environment(),
            Effect::UseLoader => {
                let state = self.space.loader_state();
                self.push(state.unwrap_or(0), 1, Deed::Synchronise, Home::Loader);
            }
            Effect::KeepState => {
                // The function's own address stands for its state.
                let function = self.space.c_functions(name).next();
                if let Some(function) = function {
                    self.push(function, 1, Deed::MayPass, Home::Elsewhere);
                }
                self.pass_arguments();
            }
            Effect::Unknown => self.pass_arguments(),
        }
    }

    /// With the null that ends it.
    fn string_length(&self, address: u64) -> u64 {
        let text = self
            .space
            .memory
            .read(address, LONGEST_STRING)
            .unwrap_or_default();
        1 + text.iter().take_while(|&&byte| byte != 0).count() as u64
    }

    /// How many there are is not known, so a register that is left over may count too.
    fn pass_arguments(&mut self) {
        self.touch(self.registers.argument(0), 1, Deed::Pass);
        for index in 1..REGISTER_ARGUMENTS {
            self.touch(self.registers.argument(index), 1, Deed::MayPass);
        }
    }

    /// glibc keeps a block's size in the word before it. Of another allocator's, only the start counts.
    fn block_size(&self, block: u64) -> u64 {
        const FLAGS: u64 = 7;
        let header = self
            .space
            .memory
            .word(block.wrapping_sub(WORD))
            .unwrap_or(0)
            & !FLAGS;
        let is_musl = self
            .space
            .modules()
            .iter()
            .any(|mapped| mapped.module.is_musl());
        if !is_musl && (4 * WORD..1 << 30).contains(&header) {
            header - WORD
        } else {
            WORD
        }
    }

    /// It changes the list of variables, and may move it and free the old one.
    fn change_environment(&mut self) {
        if let Some(variable) = environ(self.space)
            && let Some(list) = variable_list(self.space)
        {
            self.push(variable, WORD, Deed::Write, Home::Environment);
            self.push(
                list.start,
                list.end - list.start,
                Deed::Release,
                Home::Environment,
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn setting_a_lock_up_is_a_write_and_using_it_is_not() {
        assert_eq!(
            effect_of("pthread_mutex_init"),
            Some(Effect::First(Deed::Write))
        );
        assert_eq!(
            effect_of("pthread_mutex_lock"),
            Some(Effect::First(Deed::Synchronise))
        );
        assert_eq!(
            effect_of("pthread_cond_timedwait"),
            Some(Effect::WaitOnCondition)
        );
        assert_eq!(effect_of("__memcpy_chk"), Some(Effect::Copy));
        assert_eq!(effect_of("hipInit"), None);
    }
}
