"""The papers' data sets as facts: their domains, classes, splits and taxonomies."""

from typing import NamedTuple

# The name that a report prints for a benchmark, where it differs from the benchmark's own.
TITLES = {
    "pacs": "PACS",
    "vlcs": "VLCS",
    "officehome": "OfficeHome",
    "imagenet-dt": "ImageNet-Attribute-DT",
    "cub-dt": "CUB-DT",
    "dt14": "DT-14",
    "dt40": "DT-40",
}


class ImageBenchmark(NamedTuple):
    """One of the FOND paper's image data sets."""

    domains: dict[str, int]  # name -> image count, in the paper's order
    class_count: int
    splits: dict[str, tuple[list[int], list[int], list[int]]]  # "low" or "high" -> a list of class indices a source


def _list_range(first: int, last: int) -> list[int]:
    return list(range(first, last + 1))


_PACS_SPLITS = {"low": ([0, 1, 2], [2, 3, 4], [4, 5, 6]), "high": ([0, 1, 2, 3], [2, 3, 4, 5], [0, 4, 5, 6])}

IMAGES = {
    "vlcs": ImageBenchmark(
        {"Caltech101": 1415, "LabelMe": 2656, "SUN09": 3282, "VOC2007": 3376},
        5,
        {"low": ([0, 1, 2], [2, 3], [3, 4]), "high": ([0, 1, 2], [2, 3, 4], [0, 3, 4])},
    ),
    "pacs": ImageBenchmark({"art_painting": 2048, "cartoon": 2344, "photo": 1670, "sketch": 3929}, 7, _PACS_SPLITS),
    "officehome": ImageBenchmark(
        {"Art": 2427, "Clipart": 4365, "Product": 4439, "Real World": 4357},
        65,
        {
            "low": (_list_range(0, 29), _list_range(14, 43), _list_range(35, 64)),
            "high": (_list_range(0, 37), _list_range(5, 43), _list_range(27, 64)),
        },
    ),
    "shapes": ImageBenchmark({"dotted": 700, "noisy": 700, "plain": 700, "striped": 700}, 7, _PACS_SPLITS),
}

# Other packages' directory names, in lower case and without separators.
DOMAIN_ALIASES = {"caltech": "caltech101", "sun": "sun09", "pascal": "voc2007"}


def get_source_classes(benchmark: str, split: str, target_index: int) -> list[list[int]]:
    """Return the class indices of each of the three sources, in ascending order of domain index.

    `benchmark` is a key of `IMAGES`, `split` is "low" or "high", and `target_index` is the target's domain index.
    """
    class_lists = IMAGES[benchmark].splits[split]
    return [class_lists[(target_index + 2 - source_index) % 3] for source_index in range(3)]


class TreeBenchmark(NamedTuple):
    """One of the TSDA paper's data sets."""

    newick: str  # the taxonomy, with its leaves in domain order
    sources: tuple[int, ...]  # domain indices


TREES = {
    "dt14": TreeBenchmark(
        "(((((d00,d01),d02),(d03,(d04,d05))),d06),(((d07,(d08,d09)),d10),(d11,(d12,(d13)))));", (0, 1, 2, 3)
    ),
    "dt40": TreeBenchmark(
        "(((((d00,(d01,d02)),(d03,(d04,d05))),((d06,d07),d08)),((((d09,d10)),d11),(((d12,d13),(d14,d15)),(d16,d17)))),"
        "((((d18,d19),((d20,d21),(d22,d23))),(((d24,d25),d26),(d27,(d28,d29)))),"
        "(((d30,d31),(d32,d33)),(((d34,d35),(d36,d37)),(d38,d39)))));",
        (14, 17, 20, 23, 26, 29),
    ),
    "imagenet-dt": TreeBenchmark(
        "(((((Basset,Beagle,(Whippet)Greyhound)Hound,(Australian_Terrier)Terrier)Hunting_Dog,"
        "((Briard,Collie)Shepherd_Dog,Great_Dane,St_Bernard)Working_Dog)Dog)Canine,"
        "(((Tabby,Egyptian_Cat)Domestic_Cat,(Cougar)Wildcat)Cat)Feline)Carnivore;",
        (6, 7, 8, 9, 10),
    ),
    "cub-dt": TreeBenchmark(
        "((((Least_Auklet,Parakeet_Auklet)Aethia)Alcidae)Charadriiformes,"
        "(((Red_winged_Blackbird,Yellow_headed_Blackbird)Agelaius)Fringillidae,"
        "((Lazuli_Bunting,Painted_Bunting)Passerina)Cardinalidae,((Bronzed_Cowbird,Shiny_Cowbird)Molothrus)Icteridae,"
        "((Loggerhead_Shrike,Great_Grey_Shrike)Lanius)Laniidae,"
        "((Baird_Sparrow,Henslow_Sparrow)Centronyx,(Nelson_Sharp_tailed_Sparrow,Seaside_Sparrow)Ammospiza)Passerellidae,"
        "((Canada_Warbler,Wilson_Warbler)Cardellina,(Chestnut_sided_Warbler,Myrtle_Warbler)Setophaga)Parulidae)"
        "Passeriformes)Aves;",
        tuple(range(9)),
    ),
}

# CUB-200-2011's class numbers.
CUB_SPECIES = {
    6: "Least_Auklet", 7: "Parakeet_Auklet", 10: "Red_winged_Blackbird", 12: "Yellow_headed_Blackbird",
    15: "Lazuli_Bunting", 16: "Painted_Bunting", 26: "Bronzed_Cowbird", 27: "Shiny_Cowbird",
    111: "Loggerhead_Shrike", 112: "Great_Grey_Shrike", 113: "Baird_Sparrow", 123: "Henslow_Sparrow",
    126: "Nelson_Sharp_tailed_Sparrow", 128: "Seaside_Sparrow", 162: "Canada_Warbler", 180: "Wilson_Warbler",
    165: "Chestnut_sided_Warbler", 171: "Myrtle_Warbler",
}  # fmt: skip

# The data sets behind each table of results, by the names that `--data` takes.
TABLE_SETS = {
    "fond2": ("pacs", "vlcs", "officehome"),
    "tsda1": ("imagenet-dt",),
    "tsda2": ("cub-dt",),
    "tsda3": ("dt14-authors", "dt40-authors"),
}

# Each paper's methods, by the names that `--method` takes, in the order of its tables.
FOND_BASELINES = ("erm", "coral", "mldg", "arm", "selfreg", "cad", "transfer")
FOND_METHODS = (*FOND_BASELINES, "fond", "fond-f", "fond-fb", "fond-fba")
TSDA_BASELINES = ("source-only", "dann", "cdann", "adda", "mdd", "grda")
TSDA_METHODS = (*TSDA_BASELINES, "tsda")
