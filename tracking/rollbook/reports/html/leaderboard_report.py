"""The report of a leaderboard."""

from functools import partial

from rollbook.reports import leaderboard
from rollbook.reports.figures import charts
from rollbook.reports.html.page import Chart, chart, render
from rollbook.reports.leaderboard import LeaderboardResult
from rollbook.store.selection import Selection


def leaderboard_report(board: LeaderboardResult) -> str:
    queries = [Selection([run.run_id for run in cell.runs]).sql() for cell in board.cells]
    drawn = leaderboard_charts(board)
    return render("leaderboard.html", board=board, words=leaderboard, charts=drawn, queries=queries)


def leaderboard_charts(board: LeaderboardResult) -> list[Chart | None]:
    def rows(env: str) -> list[charts.Row]:
        kinds = {True: "tied with the best", False: "worse", None: "not ranked"}
        return [
            charts.Row(cell.label, cell.estimate, f"cell-{index}", kinds[cell.tied_with_best])
            for index, cell in enumerate(board.cells)
            if cell.env == env and cell.estimate.value is not None
        ]

    caption = "Means with 95% intervals. These can overlap even where the paired test decides."
    return [
        chart(env, caption, partial(charts.ranking, own, board.metric))
        for env in board.envs
        if (own := rows(env))
    ]
