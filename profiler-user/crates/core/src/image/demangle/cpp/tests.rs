use super::*;

const LIMIT: usize = 16 << 10;

/// The texts are those of `c++filt --no-verbose`, without return types.
const AS_BY_GNU: &[(&str, &str)] = &[
    (
        "_ZNSt6vectorIiSaIiEE9push_backERKi",
        "std::vector<int, std::allocator<int> >::push_back(int const&)",
    ),
    (
        "_ZNSsC1EPKc",
        "std::basic_string<char, std::char_traits<char>, std::allocator<char> >::basic_string(char const*)",
    ),
    ("_ZNKSs4sizeEv", "std::string::size() const"),
    ("_ZN12_GLOBAL__N_11aD2Ev", "(anonymous namespace)::a::~a()"),
    ("_ZN1a1fB5cxx11Ev", "a::f[abi:cxx11]()"),
    ("_ZN1bCI21aEi", "b::a(int)"),
    ("_ZNKR1aclEv", "a::operator()() const &"),
    ("_ZN1alsIiEEvT_", "a::operator<< <int>(int)"),
    ("_ZN1acvT_IiEEv", "a::operator int<int>()"),
    ("_Zli3_kme", r#"operator"" _km(long double)"#),
    ("_ZN1aawEv", "a::operator co_await()"),
    ("_Znam", "operator new[](unsigned long)"),
    ("_ZNK1assERKS_", "a::operator<=>(a const&) const"),
    ("_ZW3netW3tcp4sendv", "send@net.tcp()"),
    ("_Z1fPFPA2_iiERA3_A4_i", "f(int (*(*)(int)) [2], int (&) [3][4])"),
    ("_Z1fM1aKDoFivREMS_i", "f(int (a::*)() noexcept const &, int a::*)"),
    (
        "_Z1fDv4_fCdDunDnz",
        "f(float __vector(4), double _Complex, char8_t, __int128, decltype(nullptr), ...)",
    ),
    ("_Z1fDF16_DF32xPU3AS1i", "f(_Float16, _Float32x, int AS1*)"),
    ("_Z1fIJiRcEEvDpOT_", "f<int, char&>(int&&, char&)"),
    ("_Z1fIKiEvRKT_", "f<int const>(int const&)"),
    ("_Z1fIA3_cEvRKT_", "f<char [3]>(char const (&) [3])"),
    ("_Z1fI1aIiEJEEvv", "f<a<int>>()"),
    ("_Z1fILi1ELjn2ELb1ELc97ELDnEEvv", "f<1, -2u, true, (char)97, decltype(nullptr)>()"),
    ("_Z1fIXadL_ZN1a1gEvEEEvv", "f<&a::g>()"),
    ("_Z1fIXtl1pLi1ELd4004000000000000EEEEvv", "f<p{1, (double)[4004000000000000]}>()"),
    ("_Z1fIJiEEv1aIXsZT_EE", "f<int>(a<1>)"),
    ("_Z1fIiEvT_DTplfp_Li1EE", "f<int>(int, decltype ({parm#1}+(1)))"),
    ("_Z1fIiEvT_DTcldtfp_1gLi1EEE", "f<int>(int, decltype (({parm#1}.g)(1)))"),
    ("_Z1fIJiEEvDpT_DTfrplfp_E", "f<int>(int, decltype (({parm#1}+...)))"),
    (
        "_Z1fIiEvT_DTcmnw_S0_pifp_EscS0_fp_E",
        "f<int>(int, decltype ((new int({parm#1})),(static_cast<int>({parm#1}))))",
    ),
    ("_Z1fIiEv1aIXsr3std1bIT_EE5valueEE", "f<int>(a<std::b<int>::value>)"),
    ("_Z1fIiEv1aIXsr1bIT_E5valueEE", "f<int>(a<b<int>::value>)"),
    ("_Z1fIiEv1aIXqugtstT_Li4ELi1ELi2EEE", "f<int>(a<(((sizeof (int))>(4)))?(1) : (2)>)"),
    ("_ZZ4mainENKUlT_E0_clIiEEDaS_", "main::{lambda(auto:1)#2}::operator()<int>(int) const"),
    (
        "_ZZ4mainENKUlTyT_E_clIiEEDaS_",
        "main::{lambda<typename $T0>($T0)#1}::operator()<int>(int) const",
    ),
    ("_ZZ1fvEN1aUt_1gE_0v", "f()::a::{unnamed type#1}::g()"),
    ("_ZZN1a1gEiEd_NKUlvE_clEv", "a::g(int)::{default arg#1}::{lambda()#1}::operator()() const"),
    ("_ZNK1a1fMUlvE_clEv", "a::f::{lambda()#1}::operator()() const"),
    ("_ZThn8_N1a1fEv", "non-virtual thunk to a::f()"),
    ("_ZTv0_n24_N1aD0Ev", "virtual thunk to a::~a()"),
    ("_ZTch0_h16_N1a1fEv", "covariant return thunk to a::f()"),
    ("_ZGTt1fv", "transaction clone for f()"),
    ("_ZTW1x", "TLS wrapper function for x"),
    ("_ZTC1b0_1a", "construction vtable for a-in-b"),
    ("_ZGVZ1fvE1x", "guard variable for f()::x"),
    ("_ZDC1a1bE", "[a, b]"),
];

#[test]
fn each_part_of_the_grammar_reads_as_gnu_prints_it() {
    for (mangled, text) in AS_BY_GNU {
        assert_eq!(
            demangle(mangled, Detail::Signature, LIMIT).as_deref(),
            Some(*text),
            "{mangled}"
        );
    }
}

#[test]
fn constraints_are_passed_over() {
    for mangled in ["_Z1fITk1ciEvT_", "_Z1fIiQ1cIT_EEvS0_", "_Z1fIiEvT_QrqXplfp_fp_NR1cTS0_E"] {
        assert_eq!(demangle(mangled, Detail::Signature, LIMIT).unwrap(), "f<int>(int)");
    }
}

#[test]
fn a_parameter_means_the_argument_of_the_function_that_it_is_seen_in() {
    let text = demangle("_Z1gIZ1fIiEvRT_E1aEvS2_", Detail::Signature, LIMIT);
    assert_eq!(text.unwrap(), "g<f<int>(int&)::a>(f<int>(int&)::a&)");
}

#[test]
fn a_long_name_loses_the_parameters_of_the_function_around_it() {
    let name = |limit| demangle("_ZZ1fyyyENKUliE_clEi", Detail::Signature, limit);
    assert_eq!(name(50).unwrap(), "f(...)::{lambda(int)#1}::operator()(int) const");
    assert_eq!(name(40), None);
}

#[test]
fn depth_and_circles_end_in_no_name() {
    let deep =
        ["P", "1aI", "1aIJ", "FvP", "DTng", "A1_", "Z1f", "N1acv", "UlTt", "1aIL_Z1f", "DOcv"];
    for part in deep {
        let name = format!("_Z1f{}i", part.repeat(100_000));
        assert_eq!(demangle(&name, Detail::Signature, LIMIT), None, "{part}");
    }
    let long_path = format!("_ZN{}Ev", "1a".repeat(100_000));
    for name in
        [&long_path, "_Z1fIT_EvT_", "_ZN1acvT_IS0_EEv", "_ZN1acvPT_IS1_EEv", "_Z1fS_", "_Z9a"]
    {
        assert_eq!(demangle(name, Detail::Signature, LIMIT), None, "{name:.20}");
    }
}

#[test]
fn damaged_names_give_bounded_text_or_none() {
    let mut random = fastrand::Rng::with_seed(14);
    let named = (0..30_000).filter(|_| {
        let [mut name, other] = [(); 2].map(|()| random.choice(AS_BY_GNU).unwrap().0.to_owned());
        for _ in 0..random.usize(1..4) {
            let (at, from) = (random.usize(2..=name.len()), random.usize(2..other.len()));
            let end = name.len().min(at + random.usize(..3));
            name.replace_range(at..end, &other[from..other.len().min(from + random.usize(..6))]);
        }
        name.insert(random.usize(..=name.len()), ['_', 'é'][random.usize(..2)]);
        let name = if random.u8(..4) > 0 { name.replace('é', "") } else { name };
        let detail = [Detail::Name, Detail::Signature][random.usize(..2)];
        demangle(&name, detail, 100).inspect(|text| assert!(text.len() <= 100)).is_some()
    });
    assert!((1000..30_000).contains(&named.count()));
}
