import pytest

from helmeff_ray.targets.gpus import GPUS, datasheet, is_of_type

SPELLINGS = {
    "A100 40GB": ["a100_40", "a100-40g", "a100_40gb", "A100 40 GB", "A100-SXM4-40GB", "NVIDIA A100-PCIE-40GB"],
    "A100 PCIe": ["nvidia_a100_80gb_pcie", "a100-pcie"],
    "A100": ["a100", "a100_80", "A100-80G", "NVIDIA A100-SXM4-80GB"],
    "V100 16GB": ["Tesla V100-SXM2-16GB", "v100-16"],
    "V100": ["v100", "Tesla V100-PCIE-32GB"],
    "T4": ["Tesla T4", "t4_16gb"],
    "A10": ["NVIDIA A10", "a10_24gb"],
    "A40": ["NVIDIA A40", "a40_48gb"],
    "L40": ["NVIDIA L40"],
    "L40S": ["NVIDIA L40S", "NVIDIA L40S-48Q"],
    "H100": ["NVIDIA H100 80GB HBM3", "h100_80"],
    "H100 NVL": ["NVIDIA H100 NVL", "h100_nvl_94gb"],
    "H800": ["NVIDIA H800"],
    "H200": ["NVIDIA H200", "NVIDIA H200-SXM-141GB"],
    "GH200": ["gh200", "NVIDIA GH200 480GB", "NVIDIA GH200 120GB", "gh200_96gb"],
    "GH200 144GB": ["NVIDIA GH200 144G HBM3e", "gh200_141gb"],
    "B200": ["NVIDIA B200", "b200_180gb", "b200_192gb"],
    "GB200": ["NVIDIA GB200"],
    "B300": ["NVIDIA B300 SXM6 AC"],
    "MI300X": ["AMD Instinct MI300X", "AMD-Instinct-MI300X-OAM"],
    "MI325X": ["AMD Instinct MI325X"],
    "RTX-4090": ["NVIDIA GeForce RTX 4090", "rtx4090", "rtx_4090"],
    "RTX-6000-Ada": ["NVIDIA RTX 6000 Ada Generation"],
    "RTX-PRO-6000": ["NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtxpro6000"],
    "RTX-PRO-6000 Workstation": ["NVIDIA RTX PRO 6000 Blackwell Workstation Edition"],
}


@pytest.mark.parametrize("card", SPELLINGS)
def test_a_card_is_known_however_a_site_spells_it(card):
    assert {name: datasheet(name).name for name in SPELLINGS[card]} == dict.fromkeys(SPELLINGS[card], card)


@pytest.mark.parametrize("name", ["NVIDIA A100-SXM-64GB", "a100_64"])
def test_a_card_with_no_datasheet_has_its_own_memory_and_says_what_was_assumed(name):
    gpu = datasheet(name)
    assert (gpu.name, gpu.memory_gib) == ("A100 64GB (speed assumed)", 64) and gpu not in GPUS


def test_the_list_holds_whole_cards_which_their_own_names_find():
    assert [datasheet(gpu.name) for gpu in GPUS] == list(GPUS)
    assert not any(is_of_type(gpu.name, "MIG") for gpu in GPUS)


@pytest.mark.parametrize(
    "name",
    [
        *["", "gpu", "A card of the future", "NVIDIA H20", "NVIDIA RTX A6000", "Quadro RTX 6000"],
        # Another size of a known card.
        *["A100-SXM4-96GB", "a100_20", "NVIDIA H100 94GB", "h100_40gb", "rtx4090_48g", "GRID A100-20C", "A10-4Q"],
        # Another card with a known card's name.
        *["NVIDIA H800 PCIe", "NVIDIA GeForce RTX 4090 Laptop GPU", "NVIDIA GeForce RTX 4090 D"],
        "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition",
        # A slice of no size, of an unknown card, or that its card does not have.
        *["a100_mig", "NVIDIA H20 MIG 1g.12gb", "A100-SXM4-40GB MIG 3g.40gb", "l40s_1g.6gb", "a100_5g.50gb"],
    ],
)
def test_what_is_not_known_is_not_taken_for_something_else(name):
    assert datasheet(name) is None


@pytest.mark.parametrize(
    ("name", "card", "gib", "memory_share", "arithmetic_share"),
    [
        ("a100_1g.5gb", "A100 40GB", 5, 1 / 8, 1 / 7),
        ("a100_3g.20gb", "A100 40GB", 20, 1 / 2, 3 / 7),
        ("a100-2g-20gb", "A100", 20, 1 / 4, 2 / 7),
        ("a100_1g.10gb", "A100", 10, 1 / 8, 1 / 7),
        ("NVIDIA A100-SXM4-40GB MIG 1g.10gb", "A100 40GB", 10, 1 / 4, 1 / 7),
        ("NVIDIA A100-SXM4-40GB MIG 1c.3g.20gb", "A100 40GB", 20, 1 / 2, 1 / 7),
        ("nvidia_a100_80gb_pcie_3g.40gb", "A100 PCIe", 40, 1 / 2, 3 / 7),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb+me", "H100", 9.875, 1 / 8, 1 / 7),
        ("NVIDIA H200 MIG 1g.18gb", "H200", 17.5, 1 / 8, 1 / 7),
        ("NVIDIA GH200 480GB MIG 4g.48gb", "GH200", 47.5, 1 / 2, 4 / 7),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition MIG 2g.48gb", "RTX-PRO-6000", 47.5, 1 / 2, 1 / 2),
    ],
)
def test_a_slice_has_its_share_of_the_card(name, card, gib, memory_share, arithmetic_share):
    part, whole = datasheet(name), datasheet(card)
    assert part.memory_gib == gib
    assert part.bandwidth == pytest.approx(memory_share * whole.bandwidth)
    for dtype in ("bfloat16", "float32"):
        assert part.flops(dtype) == pytest.approx(arithmetic_share * whole.flops(dtype))
    assert datasheet(part.name) == part and is_of_type(name, part.name.split()[0])


@pytest.mark.parametrize("name", ["3g.40gb", "nvidia.com/mig-3g.40gb"])
def test_a_slice_of_an_unnamed_card_says_what_was_assumed(name):
    part = datasheet(name)
    assert (part.name, part.memory_gib) == ("3g.40gb (if cut from A100)", 40)
    assert part.bandwidth == datasheet("A100").bandwidth / 2


@pytest.mark.parametrize(
    ("device", "wanted", "matches"),
    [
        ("NVIDIA A100-SXM4-40GB", "a100_40", True),
        ("NVIDIA A100-SXM4-40GB", "A100", True),
        ("NVIDIA A100-SXM4-80GB", "a100_40", False),
        ("NVIDIA A100 80GB PCIe", "nvidia_a100_80gb_pcie", True),
        ("NVIDIA GeForce RTX 4090", "rtx4090", True),
        ("NVIDIA GH200 480GB", "gh200", True),
        ("NVIDIA GH200 480GB", "H100", False),
        ("NVIDIA GH200 480GB", "H200", False),
        ("NVIDIA H200", "GH200", False),
        ("NVIDIA GB200", "B200", False),
        ("NVIDIA L40S", "L40", False),
        ("NVIDIA A100-SXM4-80GB MIG 3g.40gb", "a100_3g.40gb", True),
        ("NVIDIA A100-SXM4-80GB MIG 3g.40gb", "3g.40gb", True),
        ("NVIDIA A100-SXM4-80GB MIG 3g.40gb", "A100 MIG", True),
        ("NVIDIA A100-SXM4-80GB MIG 3g.40gb", "a100_4g.40gb", False),
        ("NVIDIA A100-SXM4-80GB MIG 3g.40gb", "a100_40gb", False),
        ("NVIDIA A100-SXM4-80GB MIG 3g.40gb", "A100", False),
        ("NVIDIA A100-SXM4-40GB", "a100_7g.40gb", False),
    ],
)
def test_types_match_by_card_size_and_slice(device, wanted, matches):
    assert is_of_type(device, wanted) is matches
