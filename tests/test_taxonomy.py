import random

import dendropy
import pytest
import torch
from helpers import ROOT, assert_close, load_golden

from refimpl.common import papers
from refimpl.taxonomy import Taxonomy, embed


def test_imagenet_distances_match_the_authors():
    tree = Taxonomy.from_newick(papers.TREES["imagenet-dt"].newick)
    assert tree.leaves[:3] == ["Basset", "Beagle", "Whippet"]
    assert_close(tree.distances(), load_golden("taxonomist_hops_").A, 0)


@pytest.mark.parametrize("seed", range(10))
def test_random_trees_agree_with_dendropy(seed):
    rng, names = random.Random(seed), [f"n{i}" for i in range(12)]
    nodes = list(names)
    while len(nodes) > 1:
        rng.shuffle(nodes)
        count = rng.randint(1, 4)
        nodes[:count] = ["(" + ",".join(f"{node}:{rng.random():.3f}" for node in nodes[:count]) + ")"]
    other = dendropy.Tree.get(data=nodes[0] + ";", schema="newick", rooting="force-rooted")
    matrix, chosen = other.phylogenetic_distance_matrix(), rng.sample(names, 7)
    taxa = [other.taxon_namespace.get_taxon(name) for name in chosen]
    for lengths, measure in [(False, matrix.path_edge_count), (True, matrix.patristic_distance)]:
        expected = [[measure(a, b) for b in taxa] for a in taxa]
        assert_close(Taxonomy.from_newick(nodes[0]).distances(chosen, lengths=lengths), expected, 1e-6)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_newick_with_comments_quotes_and_any_encoding(encoding, tmp_path):
    text = "[&R] (\r\n ('it''s; (a), b':1e-3, Café_noir[a comment, it's fine]:2)0.95:1,\r\n (c)inner\r\n)root;\r\n"
    (tmp_path / "tree.nwk").write_bytes(text.encode(encoding))
    tree = Taxonomy.read(tmp_path / "tree.nwk")
    assert tree.leaves == ["it's; (a), b", "Café_noir", "c"]
    assert tree.distances(["c", "Café noir"]).tolist() == [[0, 4], [4, 0]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("((a,b),c;", "line 1, column 9"),
        ("(a,\n'b);", "line 2.*quote"),
        ("(a b,c);", "column 4.*single quotes"),
        ("(a,b);\n (c,d);", "line 2, column 2: a second tree"),
        (" [only a comment] ", "no tree"),
        ("(a,a);", "repeats the leaf 'a'"),
        ("(a,,b);", "leaf 2 .* no name"),
        ("(a);", "two leaves"),
        ('<?xml version="1.0"?>\n<phyloxml><phylogeny/></phyloxml>', "is XML"),
        pytest.param("(" * 501 + "a,b" + ")" * 501 + ";", "depth of 501", id="deep"),
        pytest.param("(" + "a," * 10_000 + "b);", "10001 leaves", id="wide"),
        pytest.param("[" * 10**5, "bad Newick", id="brackets"),
    ],
)
def test_invalid_newick_raises(text, message):
    with pytest.raises(ValueError, match=message):
        Taxonomy.from_newick(text)


def test_tree_at_depth_limit():
    tree = Taxonomy.from_newick("(" * 500 + "a" + "".join(f",n{i})" for i in range(500)) + ";")
    assert tree.distances(["a", "n499"])[0, 1] == 501


@pytest.mark.parametrize(("text", "message"), [("(a:1,b);", "'b' is missing"), ("((a:1):-2,b:1);", "above 'a' is -2")])
def test_invalid_branch_length_names_the_node(text, message):
    with pytest.raises(ValueError, match=message):
        Taxonomy.from_newick(text).distances(lengths=True)


def test_matching_domains_to_leaves(caplog):
    tree = Taxonomy.from_newick("((beagle,basset),(tabby,'a b_c','a_b c'));")
    with pytest.raises(ValueError, match="nearest: 'beagle'"):
        tree.compute_domain_distances(["beagel"])
    with pytest.raises(ValueError, match="ambiguous"):
        tree.compute_domain_distances(["a b c"])
    assert tree.compute_domain_distances(["tabby", "beagle"])[0, 1] == 4
    assert "no data: 'basset'" in caplog.text and "no information" in caplog.text


NEXUS = """#nexus
[written by a phylogenetics program]
begin taxa; dimensions ntax=4; taxlabels a A 'c d' e_f; end;
begin trees;
  translate 1 a, 2 A, 3 'c d', 4 e_f;
  tree * one = [&U] ((1:1,2:1)near[&height=1],(3,4));
end;
"""


def test_nexus_files():
    assert Taxonomy.read(ROOT / "tests/cases/tree.nex").distances(list("abcd"))[0].tolist() == [0, 2, 4, 4]
    tree = Taxonomy.from_newick(NEXUS)
    assert tree.leaves == Taxonomy.from_newick(tree.newick).leaves == ["a", "A", "c d", "e_f"]
    assert tree.get_groups(["e f", "A"]) == {"near": [1]}
    with pytest.raises(ValueError, match="holds 2 trees"):
        Taxonomy.from_newick(NEXUS + "begin trees; tree two = (a,A); end;")
    for cut in range(6, NEXUS.index("4));") + 2):
        with pytest.raises(ValueError, match="NEXUS|Newick|two leaves"):
            Taxonomy.from_newick(NEXUS[:cut])


@pytest.mark.parametrize(
    ("commands", "leaves"),
    [
        ("UTREE 1 = ((wren: 0.2, robin: 0.2): 0.5, heron: 0.7);", ["wren", "robin", "heron"]),
        (
            "translate 1 wren, 2 robin, 3 'a; tree b = c'; [tree x = ;] utree t = ((1,2),3);",
            ["wren", "robin", "a; tree b = c"],
        ),
        ("tree t = [&R] ((10,1),2);", ["10", "1", "2"]),
        ("TREE 'my tree' = ((3,1),2);", ["3", "1", "2"]),
    ],
)
def test_nexus_without_taxa_block(commands, leaves):
    tree = Taxonomy.from_newick(f"#NEXUS\nBEGIN TREES;\n  {commands}\nEND;\n")
    assert tree.leaves == leaves
    assert tree.distances()[0].tolist() == [0, 2, 3]


def test_from_paths():
    tree = Taxonomy.from_paths([("west", "Côte d'Ivoire"), ("east", "a, b"), ("west", "Mali")])
    assert tree.leaves == ["west/Côte d'Ivoire", "west/Mali", "east/a, b"]
    assert tree.distances()[0].tolist() == [0, 2, 4]
    assert tree.get_groups(tree.leaves) == {"west": [0, 1], "east": [2]}


def test_embedding_inner_products_decay_with_distance():
    hops = Taxonomy.from_newick(papers.TREES["dt40"].newick).distances()
    assert_close(embed(hops) @ embed(hops).T, torch.exp(1 - hops / 2), 1e-5)
