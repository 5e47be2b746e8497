//! Instructions that C seldom yields. tests/gpu/test_stand_in.py checks the rest against gcc.

use super::*;
use crate::memory::Memory;

/// Runs `body` in a warp whose lane is `%t`, and gives each lane's `%x0`.
fn run(body: &str) -> Outcome<Vec<u64>> {
    let text = format!(
        ".version 8.0 .target sm_80 .entry k(.param .u64 out) {{
            .reg .b64 %x<4>, %out; .reg .b32 %r<4>, %t; .reg .pred %p<2>;
            mov.u32 %t, %tid.x; ld.param.u64 %out, [out]; mad.wide.u32 %out, %t, 8, %out;
            {body}
            st.global.u64 [%out], %x0;
        }}"
    );
    let mut memory = Memory::new(256);
    let (kernels, _) = load(&text, &Settings::read()?, &mut memory)?;
    let out = memory.allocate(256)?;
    let params = out.to_le_bytes().into();
    kernels[0]
        .run(&Launch { grid: [1; 3], block: [32, 1, 1], dynamic_bytes: 0, params }, &mut memory)?;
    let (values, _) = memory.range(out, 256)?.as_chunks();
    Ok(values.iter().map(|&bytes| u64::from_le_bytes(bytes)).collect())
}

#[test]
fn words_have_the_documented_values() {
    let one_third = (1.0_f32 / 3.0).to_bits();
    for (body, expected) in [
        ("bfe.s32 %r0, 0xa50, 4, 8;", i32::from(0xa5_u8 as i8) as u32),
        ("bfe.u32 %r0, 0xf0000000, 28, 9;", 15),
        ("bfi.b32 %r0, 0xabc, 0x11111111, 8, 8;", 0x1111_bc11),
        ("prmt.b32 %r0, 0x03020180, 0x07060504, 0x8741;", 0xff07_0401),
        ("shf.r.clamp.b32 %r0, 1, 2, 40;", 2),
        ("shr.s32 %r0, -8, 99;", u32::MAX),
        ("bfind.s32 %r0, -9;", 3),
        ("brev.b32 %r0, 6;", 6_u32.reverse_bits()),
        ("lop3.b32 %r0, 12, 10, 1, 0xea;", 12 & 10 | 1),
        ("add.sat.s32 %r0, 0x7fffffff, 1;", i32::MAX as u32),
        ("cvt.rzi.s32.f32 %r0, 0f7f000000;", i32::MAX as u32),
        ("cvt.rni.s32.f64 %r0, 2.5;", 2),
        ("cvt.sat.u8.s32 %r0, 300;", 255),
        ("div.rz.f32 %r0, 1.0, 3.0;", one_third - 1),
        ("add.ftz.f32 %r0, 0f00000001, 0f00000001;", 0),
        ("min.f32 %r0, 0f00000000, 0f80000000;", 1 << 31),
        ("setp.lt.and.s32 %p0|%p1, 1, 0, 1; selp.u32 %r0, 7, 8, %p1;", 7),
    ] {
        let all = run(&format!("{body} cvt.u64.u32 %x0, %r0;")).unwrap();
        assert_eq!(all, [u64::from(expected); 32], "{body}");
    }
}

#[test]
fn carry_chains_make_wide_numbers() {
    let body = "mad.lo.cc.u32 %r0, %t, 0xf1234567, -5; madc.hi.u32 %r1, %t, 0xf1234567, 3;
                sub.cc.u32 %r0, %r0, 0x80000000; subc.u32 %r1, %r1, 1; mov.b64 %x0, {%r0, %r1};";
    let expected = (0..32).map(|lane| lane * 0xf123_4567 + 0x3_ffff_fffb - 0x1_8000_0000);
    assert_eq!(run(body).unwrap(), expected.collect::<Vec<u64>>());
}

#[test]
fn lanes_that_part_meet_again_at_a_shuffle() {
    let body = "cases: .branchtargets join, late; and.b32 %r1, %t, 1; mov.u32 %r0, %t;
                brx.idx %r1, cases;
                join: shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1; cvt.u64.u32 %x0, %r0; bra end;
                late: add.u32 %r0, %r0, 100; bra join; end:";
    let expected = (0..32).map(|lane| if lane % 2 == 0 { lane + 101 } else { lane - 1 });
    assert_eq!(run(body).unwrap(), expected.collect::<Vec<u64>>());
}

#[test]
fn memory_is_poisoned_and_checked() {
    let shared = |access| run(&format!(".shared .align 8 .b8 s[12]; {access}"));
    assert_eq!(shared("ld.shared.u64 %x0, [s];").unwrap()[0], 0x7f7f_7f7f_7f7f_7f7f);
    assert_eq!(shared("ld.shared.u64 %x0, [s+8];"), Err(Status::IllegalAddress));
    assert_eq!(shared("ld.shared.u64 %x0, [s+4];"), Err(Status::MisalignedAddress));
    assert_eq!(shared("ld.global.u64 %x0, [s];"), Err(Status::IllegalAddress));
    assert_eq!(run("ld.u8 %x0, [%out+8];"), Err(Status::IllegalAddress));
}

#[test]
fn what_is_not_understood_is_refused() {
    for body in ["add.f16 %r0, %r0, %r0;", "add.odd.u32 %r0, 1, 1;", "mov.u32 %r4, 0;", "bra lost;"]
    {
        assert_eq!(run(body), Err(Status::InvalidPtx), "{body}");
    }
}
