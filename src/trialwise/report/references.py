"""The in-text citation and full reference of each work that the methods cite."""

REFERENCES = {
    "ants": (
        "Avants et al., 2008",
        "Avants BB et al. (2008). Symmetric diffeomorphic image registration with "
        "cross-correlation. Medical Image Analysis 12:26-41. doi:10.1016/j.media.2007.06.004",
    ),
    "atropos": (
        "Avants et al., 2011",
        "Avants BB et al. (2011). An open source multivariate framework for n-tissue segmentation "
        "with evaluation on public data. Neuroinformatics 9:381-400. doi:10.1007/s12021-011-9109-y",
    ),
    "daw": (
        "Daw et al., 2011",
        "Daw ND, Gershman SJ, Seymour B, Dayan P, Dolan RJ (2011). Model-based influences on "
        "humans' choices and striatal prediction errors. Neuron 69:1204-1215.",
    ),
    "kass": (
        "Kass and Raftery, 1995",
        "Kass RE, Raftery AE (1995). Bayes factors. Journal of the American Statistical "
        "Association 90:773-795. doi:10.1080/01621459.1995.10476572",
    ),
    "katahira": (
        "Katahira, 2018",
        "Katahira K (2018). The statistical structures of reinforcement learning with asymmetric "
        "value updates. Journal of Mathematical Psychology 87:31-45. doi:10.1016/j.jmp.2018.09.002",
    ),
    "lebreton": (
        "Lebreton et al., 2019",
        "Lebreton M, Bavard S, Daunizeau J, Palminteri S (2019). Assessing inter-individual "
        "differences with task-related functional neuroimaging. Nature Human Behaviour. "
        "doi:10.1038/s41562-019-0681-8",
    ),
    "loo": (
        "Vehtari et al., 2017",
        "Vehtari A, Gelman A, Gabry J (2017). Practical Bayesian model evaluation using "
        "leave-one-out cross-validation and WAIC. Statistics and Computing 27:1413-1432. "
        "doi:10.1007/s11222-016-9696-4",
    ),
    "niimath": (
        "Rorden et al., 2024",
        "Rorden C et al. (2024). niimath and fslmaths: replication as a method to enhance popular "
        "neuroimaging tools. Aperture Neuro 4. doi:10.52294/001c.94384",
    ),
    "r_hat": (
        "Vehtari et al., 2021",
        "Vehtari A et al. (2021). Rank-normalization, folding, and localization: an improved R-hat "
        "for assessing convergence of MCMC. Bayesian Analysis 16:667-718. doi:10.1214/20-BA1221",
    ),
    "savage_dickey": (
        "Wagenmakers et al., 2010",
        "Wagenmakers E-J, Lodewyckx T, Kuriyal H, Grasman R (2010). Bayesian hypothesis testing "
        "for psychologists: a tutorial on the Savage-Dickey method. Cognitive Psychology "
        "60:158-189. doi:10.1016/j.cogpsych.2009.12.001",
    ),
    "suzuki": (
        "Suzuki et al., 2023",
        "Suzuki S et al. (2023). Individuals with problem gambling and obsessive-compulsive "
        "disorder learn through distinct reinforcement mechanisms. PLoS Biology 21:e3002031. "
        "doi:10.1371/journal.pbio.3002031",
    ),
    "voon": (
        "Voon et al., 2014",
        "Voon V et al. (2014). Disorders of compulsivity: a common bias towards learning habits. "
        "Molecular Psychiatry. doi:10.1038/mp.2014.44",
    ),
    "wilson": (
        "Wilson and Collins, 2019",
        "Wilson RC, Collins AG (2019). Ten simple rules for the computational modeling of "
        "behavioral data. eLife 8:e49547. doi:10.7554/elife.49547",
    ),
    "winkler": (
        "Winkler et al., 2014",
        "Winkler AM, Ridgway GR, Webster MA, Smith SM, Nichols TE (2014). Permutation inference "
        "for the general linear model. NeuroImage 92:381-397. doi:10.1016/j.neuroimage.2014.01.060",
    ),
}
