use super::*;
use crate::runtime::fake::FakeHost;

const LOADER: &str = "/usr/lib/gramine/sgx/loader";
const SGX_PAL: &str = "/usr/lib/gramine/sgx/libpal.so";
const DIRECT_PAL: &str = "/usr/lib/gramine/direct/libpal.so";
const LIBOS: &str = "/usr/lib/gramine/libsysdb.so";

const SIZE: u64 = 0x400_0000;
const TCS: u64 = 0x3f0_0000;
const GS: u64 = 0x3e0_0000;
const PAL_AT: u64 = 0x3d0_0000;
const LIBOS_AT: u64 = 0x3c0_0000;
const HEAP: u64 = 0x300_0000;
const SYMBOL: u64 = 0x8000;

struct FakeGramine {
    host: FakeHost,
    free: u64,
}

impl FakeGramine {
    /// What the host shows of an enclave with two TCSs.
    fn production() -> Self {
        let arguments = vec![LOADER, SGX_PAL, "init", "app"];
        let mut host = FakeHost { arguments, ..FakeHost::default() };
        host.memory.put(DBGINFO, &[0; 49712]);
        host.memory.put_words(DBGINFO, &[FakeHost::PID.0.into(), 0, SIZE]);
        host.memory.put_words(DBGINFO.plus(DBGINFO_TCSS), &[TCS, TCS + 0x1000]);
        Self { host, free: HEAP }
    }

    fn debug() -> Self {
        let mut scene = Self::production();
        scene.host.memory.put_words(Addr(TCS + TCS_OGSBASE), &[GS]);
        scene.host.memory.put_words(Addr(GS + GS_HEAP_END), &[PAL_AT]);
        scene.load_libos(SGX_PAL);
        scene
    }

    fn direct() -> Self {
        let arguments = vec![DIRECT_PAL, DIRECT_PAL, "init", "app"];
        let maps = vec![format!("{PAL_AT:x}-{:x} r-xp 00000000 08:01 5 {DIRECT_PAL}", GS)];
        let mut scene =
            Self { host: FakeHost { arguments, maps, ..FakeHost::default() }, free: HEAP };
        scene.load_libos(DIRECT_PAL);
        scene
    }

    fn load_libos(&mut self, pal: &'static str) {
        let name = self.text(LIBOS);
        self.host.symbols.insert((pal, "g_entrypoint_map"), SYMBOL);
        self.host.memory.put_words(Addr(PAL_AT + SYMBOL), &[LIBOS_AT, LIBOS_AT, name]);
    }

    fn reserve(&mut self) -> Addr {
        self.free += 256;
        Addr(self.free)
    }

    fn text(&mut self, text: &str) -> u64 {
        let at = self.reserve();
        self.host.memory.put(at, text.as_bytes());
        at.0
    }

    fn record(&mut self, words: &[u64]) -> u64 {
        let at = self.reserve();
        self.host.memory.put_words(at, words);
        at.0
    }

    fn handle(&mut self, uri: &str) -> u64 {
        let (uri, at) = (self.text(uri), self.reserve());
        self.host.memory.put_words(at.plus(96), &[uri]);
        at.0
    }

    /// The tree node of an executable `libos_vma` of v1.9 that holds an ELF header.
    fn area(&mut self, start: u64, handle: u64, offset: u64, [left, right]: [u64; 2]) -> u64 {
        self.host.memory.put(Addr(start), b"\x7fELF");
        let end = start + 0x1000;
        self.record(&[start, end, end, 5, handle, offset, left, right]) + 48
    }

    fn plant(&mut self, root: u64) {
        self.host.symbols.insert((LIBOS, "vma_tree"), SYMBOL);
        self.host.memory.put_words(Addr(LIBOS_AT + SYMBOL), &[root]);
    }

    fn hints(&self) -> Hints {
        self.host.inspect().unwrap()
    }

    /// The images after the PAL and the LibOS.
    fn mapped(&self) -> Vec<ListedImage> {
        self.hints().images.split_off(2)
    }
}

fn image(header: u64, path: &str) -> ListedImage {
    ListedImage { header: Addr(header), path: Some(path.into()) }
}

#[test]
fn a_release_build_gives_its_images_by_the_tree_of_mappings() {
    let mut scene = FakeGramine::debug();
    let [app, libc] = ["file:app", "file:/lib/libc.so.6"].map(|uri| scene.handle(uri));
    let data = scene.area(0x40_1000, app, 0, [0, 0]);
    let program = scene.area(0x40_0000, app, 0, [0, data]);
    let vdso = scene.area(0x90_0000, 0, 0, [0, 0]);
    let embedded = scene.area(0x81_0000, libc, 0x1_0000, [0, vdso]);
    let root = scene.area(0x80_0000, libc, 0, [program, embedded]);
    scene.plant(root);

    let expected = Hints {
        runtime: "gramine",
        enclaves: vec![ListedEnclave {
            base: Addr(0),
            size: Some(SIZE),
            debug: Some(true),
            threads: Some(2),
        }],
        images: vec![
            image(PAL_AT, SGX_PAL),
            image(LIBOS_AT, LIBOS),
            image(0x40_0000, "app"),
            image(0x80_0000, "/lib/libc.so.6"),
            ListedImage { header: Addr(0x90_0000), path: None },
        ],
        ..Hints::default()
    };
    assert_eq!(scene.hints(), expected);
}

#[test]
fn a_mapping_of_v1_7_has_no_valid_end() {
    let mut scene = FakeGramine::debug();
    let app = scene.handle("file:app");
    scene.host.memory.put(Addr(0x40_0000), b"\x7fELF");
    let root = scene.record(&[0, 0x40_0000, 0x40_1000, 1, app, 0, 0, 0]) + 48;
    scene.plant(root);
    assert_eq!(scene.mapped(), [image(0x40_0000, "app")]);
}

#[test]
fn a_production_enclave_is_listed_without_images() {
    let hints = FakeGramine::production().hints();
    let enclave =
        ListedEnclave { base: Addr(0), size: Some(SIZE), debug: Some(false), threads: Some(2) };
    assert_eq!((hints.enclaves, hints.images), (vec![enclave], vec![]));
}

#[test]
fn gramine_direct_is_a_simulation_whose_pal_is_a_mapped_file() {
    let mut scene = FakeGramine::direct();
    let app = scene.handle("file:app");
    let root = scene.area(0x40_0000, app, 0, [0, 0]);
    scene.plant(root);
    let hints = scene.hints();
    assert!(hints.simulated);
    assert_eq!(hints.images, [image(LIBOS_AT, LIBOS), image(0x40_0000, "app")]);
    let (mapping, _) = Mapping::parse(scene.host.maps[0].as_bytes()).unwrap();
    assert!(Gramine.suggests_simulation(&mapping));
}

#[test]
fn a_command_that_only_names_the_pal_is_not_gramine() {
    let mut scene = FakeGramine::debug();
    scene.host.arguments = vec!["/bin/cp", SGX_PAL, "here", "there"];
    assert_eq!(scene.host.inspect(), None);
}

#[test]
fn without_the_tree_the_manifest_names_the_files() {
    let manifest = b"uri = \"file:/opt/lib/\"\nother = 'file:app'\npath = \"/app\"";
    let expected = [LIBOS, "/opt/lib/", "app"].map(PathBuf::from);
    let mut scene = FakeGramine::debug();
    scene.host.contents.insert("app.manifest.sgx", manifest.into());
    assert_eq!(scene.hints().files, expected);

    // After a fork the command line has no application.
    scene.host.arguments = vec![LOADER, SGX_PAL, "child", "5"];
    scene.host.memory.put_words(Addr(GS + GS_MANIFEST_SIZE), &[manifest.len() as u64]);
    scene.host.memory.put(Addr(SIZE - 0x1000), manifest);
    assert_eq!(scene.hints().files, expected);
}

#[test]
fn a_cyclic_tree_and_a_cyclic_list_end() {
    let mut scene = FakeGramine::debug();
    let app = scene.handle("file:app");
    let root = scene.area(0x40_0000, app, 0, [0, 0]);
    scene.host.memory.put_words(Addr(root), &[root, root]);
    scene.plant(root);
    assert_eq!(scene.mapped(), [image(0x40_0000, "app")]);

    scene.plant(0);
    let name = scene.text("listed");
    let node = scene.record(&[name, 0x40_0000, 0]);
    scene.host.memory.put_words(Addr(node + 16), &[node]);
    scene.host.maps.push(format!("70000000-70010000 r--p 00000000 08:01 5 {LOADER}"));
    scene.host.symbols.insert((LOADER, "g_debug_map"), SYMBOL);
    scene.host.memory.put_words(Addr(0x7000_0000 + SYMBOL), &[node]);
    assert_eq!(scene.mapped(), [image(0x40_0000, "listed")]);
}

#[test]
fn an_endless_tree_is_given_up() {
    let mut scene = FakeGramine::debug();
    let most = images::MAX_ENTRIES;
    let root = (0..2 * most).fold(0, |left, _| scene.record(&[0, 0, 0, 0, 0, 0, left, 0]) + 48);
    scene.plant(root);
    assert_eq!(scene.mapped(), []);
    assert!(scene.host.memory.reads.get() < most + 100);
}
