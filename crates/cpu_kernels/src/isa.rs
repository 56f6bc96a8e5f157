//! Choosing an instruction set at run time.

#[cfg(target_arch = "aarch64")]
use crate::simd::Neon;
use crate::simd::Portable;
#[cfg(target_arch = "x86_64")]
use crate::simd::{Avx2, Avx512, AvxVnni};

/// An instruction set that this CPU supports. No other kind can be constructed.
#[derive(Clone, Copy)]
pub struct Isa(pub(crate) Kind);

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(AvxVnni),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "aarch64")]
    I8mm(Neon<true>),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon<false>),
    Portable(Portable),
}

impl Isa {
    /// Every instruction set that runs here, fastest first. The last is always `portable`.
    pub fn available() -> Vec<Isa> {
        let candidates = [
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Kind::Avx512),
            #[cfg(target_arch = "x86_64")]
            AvxVnni::detect().map(Kind::AvxVnni),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Kind::Avx2),
            #[cfg(all(target_arch = "aarch64", not(target_os = "macos")))]
            Neon::detect().map(Kind::I8mm),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(Kind::Neon),
            // Apple's cores run `smmla` at half the rate of `sdot`, which undoes its gain.
            #[cfg(all(target_arch = "aarch64", target_os = "macos"))]
            Neon::detect().map(Kind::I8mm),
            Some(Kind::Portable(Portable::new())),
        ];
        candidates.into_iter().flatten().map(Isa).collect()
    }

    pub(crate) fn portable() -> Isa {
        Isa(Kind::Portable(Portable::new()))
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Kind::AvxVnni(_) => "avxvnni",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Kind::I8mm(_) => "neon-i8mm",
            #[cfg(target_arch = "aarch64")]
            Kind::Neon(_) => "neon",
            Kind::Portable(_) => "portable",
        }
    }
}

impl PartialEq for Isa {
    fn eq(&self, other: &Self) -> bool {
        std::mem::discriminant(&self.0) == std::mem::discriminant(&other.0)
    }
}

/// Compiles `$body` once per instruction set, with `$simd` bound to that set's
/// [`Simd`](crate::simd::Simd), and runs the copy that `$isa` names. Each copy is a function within
/// the caller, so a profiler shows it under the caller's name.
///
/// Whatever `$body` calls must be `#[inline(always)]`, closures included. A function that is left
/// out of line is compiled for the baseline CPU, and makes a call for every vector operation.
macro_rules! dispatch {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa.0 {
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Kind::Avx512($simd) => $crate::isa::dispatch!(
                @avx512 "avx512f,avx512vl,avx512bw,avx512dq,avx512vnni,f16c", $body
            ),
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Kind::AvxVnni($simd) => {
                $crate::isa::dispatch!(@avx_vnni "avx2,fma,f16c,avxvnni", $body)
            }
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Kind::Avx2($simd) => $crate::isa::dispatch!(@avx2 "avx2,fma,f16c", $body),
            #[cfg(target_arch = "aarch64")]
            $crate::isa::Kind::I8mm($simd) => $crate::isa::dispatch!(@i8mm "dotprod,i8mm", $body),
            #[cfg(target_arch = "aarch64")]
            $crate::isa::Kind::Neon($simd) => $crate::isa::dispatch!(@neon "dotprod", $body),
            $crate::isa::Kind::Portable($simd) => $crate::isa::portable(#[inline(always)] || $body),
        }
    };
    (@$name:ident $features:literal, $body:expr) => {{
        #[target_feature(enable = $features)]
        fn $name<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        let kernel = $crate::isa::once(#[inline(always)] || $body);
        // SAFETY: the `Kind` that led here holds the proof of these features.
        unsafe { $name(kernel) }
    }};
}
pub(crate) use dispatch;

/// A closure may have an attribute only as an argument.
#[inline(always)]
pub(crate) fn once<R, F: FnOnce() -> R>(kernel: F) -> F {
    kernel
}

/// Out of line, like the other copies of a kernel, so that their callers stay small.
#[inline(never)]
pub(crate) fn portable<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}
