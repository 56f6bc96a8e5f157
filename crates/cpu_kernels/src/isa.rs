//! Choosing an instruction set at run time.

#[cfg(target_arch = "aarch64")]
use rten_simd::isa::ArmNeonIsa;
use rten_simd::isa::GenericIsa;
#[cfg(target_arch = "x86_64")]
use rten_simd::isa::{Avx2Isa, Avx512Isa};

/// An instruction set that this CPU supports. No other kind can be constructed.
#[derive(Clone, Copy)]
pub struct Isa(pub(crate) Kind);

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512Isa),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2Isa),
    #[cfg(target_arch = "aarch64")]
    Neon(ArmNeonIsa),
    Portable(GenericIsa),
}

impl Isa {
    /// Every instruction set that runs here, fastest first. The last is always `portable`.
    pub fn available() -> Vec<Isa> {
        let candidates = [
            #[cfg(target_arch = "x86_64")]
            Avx512Isa::new().filter(|_| is_x86_feature_detected!("avx512vnni")).map(Kind::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx2Isa::new().map(Kind::Avx2),
            #[cfg(target_arch = "aarch64")]
            ArmNeonIsa::new()
                .filter(|_| std::arch::is_aarch64_feature_detected!("dotprod"))
                .map(Kind::Neon),
            Some(Kind::Portable(GenericIsa::new())),
        ];
        candidates.into_iter().flatten().map(Isa).collect()
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Kind::Neon(_) => "neon",
            Kind::Portable(_) => "portable",
        }
    }
}

/// Compiles `$body` once per instruction set, with `$simd` bound to that set's
/// [`Simd`](crate::simd::Simd), and runs the copy that `$isa` names.
///
/// Whatever `$body` calls must be `#[inline(always)]`, closures included. A function that is left
/// out of line is compiled for the baseline CPU, and makes a call for every vector operation.
macro_rules! dispatch {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa.0 {
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Kind::Avx512($simd) => dispatch!(@run $simd, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Kind::Avx2($simd) => dispatch!(@run $simd, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::isa::Kind::Neon($simd) => dispatch!(@run $simd, $body),
            $crate::isa::Kind::Portable($simd) => dispatch!(@run $simd, $body),
        }
    };
    (@run $simd:ident, $body:expr) => {
        $crate::simd::Simd::vectorize($simd, #[inline(always)] || $body)
    };
}
pub(crate) use dispatch;
